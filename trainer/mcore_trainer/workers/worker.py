"""One rank's actor, critic, reference policy and rollout engine. It knows nothing of Ray."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import mcore_compat

from ..algorithms.advantages import raw_advantages
from ..algorithms.losses import policy_terms, value_terms
from ..batch import Batch, Fields, Place
from ..checkpoint import ACTOR_MODEL
from ..checksums import in_threads
from ..config import Config
from ..config.schema import Offload
from ..errors import out_of_memory
from ..models.loading import load
from ..models.lora import Lora
from ..models.model import Model
from ..models.saving import save
from ..models.scoring import Scoring
from ..models.source import Source
from ..rollout.engine import Engine
from ..rollout.interface import Completion, Rollout, Sampling
from ..runtime import current_device
from .learner import Head, Learner

_ROLLOUT_SETTINGS = "Lower actor_rollout_ref.rollout.gpu_memory_utilization or max_num_seqs."
_TRANSFER_SETTINGS = "Leave actor_rollout_ref.rollout.free_cache_engine on, or use more GPUs."


class Worker:
    """The roles are "actor", "critic" and "ref"."""

    def __init__(self, config: Config, total_steps: int) -> None:
        self._config = config
        self._groups = groups = mcore_compat.process_groups()
        actor, source = config.actor, Source.find(config.actor_rollout_ref.model.path)
        distributed = actor.megatron.use_distributed_optimizer and groups.replicas.size() > 1
        trained = partial(Learner, total_steps=total_steps, distributed=distributed)
        # Rollouts read the actor's weights, so those always stay.
        resident = actor.megatron.model_copy(update={"param_offload": False})
        self.learners = {"actor": trained(self._load(source, "actor"), actor, resident)}
        if config.has_reference:
            offload = Offload(param_offload=config.actor_rollout_ref.ref.megatron.param_offload)
            self.learners["ref"] = Learner(self._load(source, "ref"), actor, offload)
        if config.has_critic:
            if config.critic.model.path:
                source = Source.find(config.critic.model.path)
            critic = self._load(source, "critic")
            self.learners["critic"] = trained(critic, config.critic, config.critic.megatron)
        rollout = config.rollout
        sharing_memory = groups.world.size() if current_device().type == "cpu" else 1
        self._rollout: Rollout = Engine(
            self.learners["actor"].model,
            max_length=config.data.max_prompt_length + config.data.max_response_length,
            max_sequences=min(rollout.max_num_seqs, config.data.train_batch_size * rollout.n),
            max_prefill_tokens=rollout.max_num_batched_tokens,
            memory_fraction=rollout.gpu_memory_utilization / sharing_memory,
            eager=rollout.enforce_eager,
        )

    def describe(self) -> str:
        config = self.learners["actor"].model.config
        graphs = current_device().type == "cuda" and not self._config.rollout.enforce_eager
        decoding = "CUDA graphs" if graphs else "eager"
        return f"{config.params_dtype}, {config.transformer_impl} layers, {decoding} decoding"

    def places(self) -> dict[str, Place]:
        """In rollouts, context-parallel ranks work on their own."""
        groups = self._groups
        leads = groups.tp.rank() == 0 and groups.pp.rank() == groups.pp.size() - 1
        learning = Place(groups.dp.rank(), leads and groups.cp.rank() == 0)
        return {
            "generate": Place(groups.replicas.rank(), leads),
            "score": learning,
            "update": learning,
        }

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        n: int,
        sampling: Sampling,
        step: int = 0,
        keep_routes: bool = True,
    ) -> list[Completion]:
        """The random numbers depend on `step`, not on earlier calls, so a resume repeats them."""
        rollout = self._config.rollout
        seed = random.Random(f"{rollout.seed} {step} {self._groups.replicas.rank()}").getrandbits(
            63
        )
        with out_of_memory("a rollout", _ROLLOUT_SETTINGS):
            completions = self._rollout.generate(prompts, n, sampling, seed)
        return completions if keep_routes else [replace(x, routes=None) for x in completions]

    def release_cache(self) -> None:
        self._rollout.release()

    def recover(self) -> None:
        """After a failed call, make room for a save. It hangs if a collective is left waiting."""
        if current_device().type == "cuda":
            torch.cuda.synchronize()
        gc.collect()  # The error's traceback holds the call's tensors.
        self.release_cache()

    def score(self, batch: Batch, role: str) -> Fields:
        """The critic's `values`, or a policy's `log_probs` and `entropy`."""
        learner = self.learners[role]
        head = self._values if role == "critic" else self._log_probs
        with out_of_memory(f"the {role}'s scoring", _micro_batch_setting(role)):
            return learner.score(batch.for_role(role), partial(head, learner.model))

    def update(self, batch: Batch, role: str) -> tuple[Fields, dict[str, float]]:
        """One optimizer step on this rank's share of a mini-batch. Returns per-token terms too."""
        head: Head = self._value_loss if role == "critic" else self._policy_loss
        with out_of_memory(f"the {role}'s update", _micro_batch_setting(role)):
            return self.learners[role].update(batch.for_role(role), head)

    def advance_schedule(self, role: str) -> None:
        self.learners[role].optimizer.advance_schedule()

    def save(self, folder: Path) -> None:
        torch.cuda.empty_cache()  # NCCL allocates beside torch when a group is first used.
        with out_of_memory("saving", _TRANSFER_SETTINGS):
            save(self.learners["actor"].model, folder / ACTOR_MODEL, quantize=False)
            for role in self._trained_roles():
                self.learners[role].save(folder / role)

    def load(self, folder: Path, weights_only: bool = False) -> None:
        with out_of_memory("resuming", _TRANSFER_SETTINGS):
            for role in self._trained_roles():
                self.learners[role].load(folder / role, weights_only=weights_only)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Work for the CPU, such as checksums, that the driver spreads over the workers."""
        return in_threads(function, items)

    def _trained_roles(self) -> list[str]:
        return [role for role in self.learners if role != "ref"]

    def _load(self, source: Source, role: str) -> Model:
        megatron, device = self._config.actor.megatron, current_device()
        dtype = megatron.dtype or ("bfloat16" if device.type == "cuda" else "float32")
        overrides = megatron.override_transformer_config.model_dump(exclude_none=True)
        model = (self._config.critic if role == "critic" else self._config.actor_rollout_ref).model
        lora = Lora(model.lora_rank, model.lora_alpha, model.target_modules, model.exclude_modules)
        return load(
            source,
            getattr(torch, dtype),
            device,
            overrides,
            lora=lora if model.lora_rank and role != "ref" else None,
            critic=role == "critic",
            exportable=role == "actor",
        )

    def _log_probs(self, model: Model, scoring: Scoring, hidden: torch.Tensor, _: Fields) -> Fields:
        log_probs, entropy = scoring.log_probs(model, hidden, self._config.rollout.temperature)
        return {"log_probs": log_probs, "entropy": entropy}

    def _values(self, model: Model, scoring: Scoring, hidden: torch.Tensor, _: Fields) -> Fields:
        return {"values": scoring.values(model, hidden)}

    def _policy_loss(self, scoring: Scoring, hidden: torch.Tensor, fields: Fields) -> Fields:
        scores = self._log_probs(self.learners["actor"].model, scoring, hidden, fields)
        terms = policy_terms(scores["log_probs"], scores["entropy"], fields, self._config.actor)
        return scores | terms

    def _value_loss(self, scoring: Scoring, hidden: torch.Tensor, fields: Fields) -> Fields:
        values = scoring.values(self.learners["critic"].model, hidden)
        if "values" not in fields:  # On-policy: these are the old values, and give the returns.
            algorithm, longest = self._config.algorithm, self._config.data.max_response_length
            inputs = fields["rewards"], (old := values.detach()), fields["goes_on"]
            returns = old + raw_advantages(*inputs, algorithm.gamma, algorithm.lam, longest)
            fields = fields | {"values": old, "returns": returns}
        return value_terms(values, fields, self._config.critic.cliprange_value)


def _micro_batch_setting(role: str) -> str:
    section = "critic" if role == "critic" else "actor_rollout_ref.actor"
    return (
        f"Lower {section}.ppo_max_token_len_per_gpu, or set actor_rollout_ref.actor.megatron."
        "override_transformer_config.recompute_granularity=full."
    )
