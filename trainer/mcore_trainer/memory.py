"""Estimates the bytes that a job needs on each GPU, without building a model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .config.schema import Config, Offload, Update
from .models.source import Source
from .models.stages import FIRST, LAST, stage_layers
from .sizes import Size, layer_sizes


@dataclass(frozen=True)
class Item:
    name: str
    bytes: float
    only_in: str | None = None
    """The phase in which it is on the GPU, unless it stays there."""


def peak(items: list[Item]) -> float:
    """The phases are the roles' and the rollout."""
    phases = {item.only_in for item in items}
    return max(sum(x.bytes for x in items if x.only_in in (None, phase)) for phase in phases)


class Estimate:
    """`sources` has the actor's, and any critic's."""

    def __init__(self, config: Config, sources: Mapping[str, Source]) -> None:
        self._config, self._sources = config, sources
        megatron, trainer = config.actor.megatron, config.trainer
        self.tp, self.pp, self.cp, self.ep = megatron.layout.values()
        self.gpus = config.ranks()
        self._replicas = self.gpus // (self.tp * self.pp)
        self.dtype = megatron.dtype or ("float32" if trainer.device == "cpu" else "bfloat16")
        self._width = 4 if self.dtype == "float32" else 2

    def items(self) -> list[Item]:
        """What the fullest pipeline stage holds."""
        return max((list(self._stage(stage)) for stage in range(self.pp)), key=peak)

    def _stage(self, stage: int) -> Iterator[Item]:
        config = self._config
        lora = config.actor_rollout_ref.model.lora_rank
        yield from self._trained("actor", stage, config.actor, config.actor.megatron, lora)
        if config.has_critic:
            critic = config.critic
            yield from self._trained(
                "critic", stage, critic, critic.megatron, critic.model.lora_rank
            )
        if config.has_reference:
            offloaded = config.actor_rollout_ref.ref.megatron.param_offload
            size = sum(self._weights("actor", stage)) * self._width
            yield Item("reference weights", size, "reference" if offloaded else None)
        yield self._cache(stage)

    def _layers(self, role: str, stage: int) -> list[Size]:
        layers = layer_sizes(self._sources[role].text, self.tp)
        overrides = self._config.actor.megatron.override_transformer_config
        ends = getattr(overrides, FIRST), getattr(overrides, LAST)
        own = stage_layers(len(layers), self.pp, *ends)[stage]
        return layers[own.start : own.stop]

    def _weights(self, role: str, stage: int) -> tuple[float, float]:
        """How many values the other weights have, and how many the routed experts."""
        source, total = self._sources[role], sum(self._layers(role, stage), Size())
        hf, first, last = source.text, stage == 0, stage == self.pp - 1
        shared = first and (hf.tie_word_embeddings or source.config.tie_word_embeddings)
        tables = first + (last and role == "actor" and not shared)
        embeddings = tables * hf.vocab_size * hf.hidden_size / self.tp
        return total.weights + embeddings, total.experts / self.ep

    def _trained(
        self, role: str, stage: int, update: Update, offload: Offload, lora_rank: int
    ) -> Iterator[Item]:
        dense, experts = self._weights(role, stage)
        owned = dense + experts
        parts = [("weights", owned * self._width, offload.param_offload and role != "actor")]
        if not lora_rank:  # An adapter's share is negligible.
            parts.append(("gradients", owned * 4, offload.grad_offload))
            if self._config.actor.megatron.use_distributed_optimizer:
                owned = (dense + experts * self.ep) / self._replicas
            moments_and_master = 8 if self.dtype == "float32" else 12
            parts.append(("optimizer", owned * moments_and_master, offload.optimizer_offload))
        for name, size, offloaded in parts:
            yield Item(f"{role} {name}", size, role if offloaded else None)
        yield Item(f"{role} activations", self._activations(role, stage, update), role)

    def _activations(self, role: str, stage: int, update: Update) -> float:
        config, layers = self._config, [x.activations for x in self._layers(role, stage)]
        samples = update.ppo_mini_batch_size * config.rollout.n * self.cp / self._replicas
        share = math.ceil(samples) * self._longest
        tokens = max(update.ppo_max_token_len_per_gpu * self.cp, self._longest)
        if update.ppo_micro_batch_size_per_gpu and not update.use_dynamic_bsz:
            tokens = min(tokens, update.ppo_micro_batch_size_per_gpu * self._longest)
        tokens = min(tokens, share)
        in_flight = min(share, tokens * (self.pp - stage))
        overrides = config.actor.megatron.override_transformer_config
        redone = len(layers) if overrides.recompute_granularity == "full" else 0
        at_once = overrides.recompute_num_layers or 0
        if overrides.recompute_method == "block":
            redone, at_once = min(at_once, len(layers)), 1
        kept = sum(layers[redone:]) + redone * self._sources[role].text.hidden_size / self.tp
        rebuilt = at_once * max(layers, default=0)
        return (in_flight * kept + tokens * rebuilt) * self._width / self.cp

    def _cache(self, stage: int) -> Item:
        config, total = self._config, sum(self._layers("actor", stage), Size())
        rollout = config.rollout
        sequences = min(rollout.max_num_seqs, config.data.train_batch_size * rollout.n)
        size = sequences * (total.cache * self._longest * self._width + total.state * 4)
        return Item("KV cache, at most", size, "rollout" if rollout.free_cache_engine else None)

    @property
    def _longest(self) -> int:
        data, context = self._config.data, self._sources["actor"].context_length
        return min(data.max_prompt_length + data.max_response_length, context)
