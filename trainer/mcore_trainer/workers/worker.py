"""One rank's actor, critic, reference policy and rollout engine. It knows nothing of Ray."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

import mcore_compat

from ..algorithms.losses import policy_terms, value_terms
from ..batch import Batch, Fields
from ..config import Config
from ..models.loading import load
from ..models.model import Model
from ..models.saving import save
from ..models.scoring import Scoring
from ..models.source import Source
from ..rollout.engine import Engine
from ..rollout.interface import Completion, Rollout, Sampling
from ..runtime import current_device
from .learner import Head, Learner


class Worker:
    """The roles are "actor", "critic" and "ref"."""

    def __init__(self, config: Config, total_steps: int) -> None:
        self._config = config
        source = Source.find(config.actor_rollout_ref.model.path)
        self.learners = {"actor": Learner(self._load(source, "actor"), config.actor, total_steps)}
        if config.has_reference:
            self.learners["ref"] = Learner(self._load(source, "ref"), config.actor)
        if config.has_critic:
            if config.critic.model.path:
                source = Source.find(config.critic.model.path)
            critic = self._load(source, "critic")
            self.learners["critic"] = Learner(critic, config.critic, total_steps)
        rollout, ranks = config.rollout, mcore_compat.process_groups().dp
        sharing_memory = ranks.size() if current_device().type == "cpu" else 1
        self._rollout: Rollout = Engine(
            self.learners["actor"].model,
            max_length=config.data.max_prompt_length + config.data.max_response_length,
            max_sequences=min(rollout.max_num_seqs, config.data.train_batch_size * rollout.n),
            max_prefill_tokens=rollout.max_num_batched_tokens,
            memory_fraction=rollout.gpu_memory_utilization / sharing_memory,
            eager=rollout.enforce_eager,
            seed=rollout.seed * 65536 + ranks.rank(),
        )

    def describe(self) -> str:
        config = self.learners["actor"].model.config
        graphs = current_device().type == "cuda" and not self._config.rollout.enforce_eager
        decoding = "CUDA graphs" if graphs else "eager"
        return f"{config.params_dtype}, {config.transformer_impl} layers, {decoding} decoding"

    def generate(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling
    ) -> list[Completion]:
        return self._rollout.generate(prompts, n, sampling)

    def score(self, batch: Batch, role: str) -> Fields:
        """The critic's `values`, or a policy's `log_probs` and `entropy`."""
        learner = self.learners[role]
        head = self._values if role == "critic" else self._log_probs
        return learner.run(batch, partial(head, learner.model))

    def update(self, batch: Batch, role: str) -> tuple[Fields, dict[str, float]]:
        """One optimizer step on this rank's share of a mini-batch. Returns per-token terms too."""
        learner = self.learners[role]
        head: Head = self._value_loss if role == "critic" else self._policy_loss
        terms = learner.run(batch, head, backward=True)
        return terms, {"lr": learner.optimizer.lr, "grad_norm": learner.optimizer.step()}

    def advance_schedule(self, role: str) -> None:
        self.learners[role].optimizer.advance_schedule()

    def save(self, folder: Path) -> None:
        save(self.learners["actor"].model, folder, quantize=False)

    def _load(self, source: Source, role: str) -> Model:
        megatron, device = self._config.actor.megatron, current_device()
        dtype = megatron.dtype or ("bfloat16" if device.type == "cuda" else "float32")
        overrides = megatron.override_transformer_config.model_dump(exclude_none=True)
        kind = {"critic": role == "critic", "exportable": role == "actor"}
        model = load(source, getattr(torch, dtype), device, overrides, **kind)
        section = self._config.critic if role == "critic" else self._config.actor_rollout_ref
        if (x := section.model).lora_rank and role != "ref":
            model.adapt(x.lora_rank, x.lora_alpha, x.target_modules, x.exclude_modules)
        return model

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
        return value_terms(values, fields, self._config.critic.cliprange_value)
