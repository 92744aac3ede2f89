"""One small forward for each kind of block, on the learner's tensors, with no host sync."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mcore_compat.kernels.cache_write import Placement, write_gqa, write_mla
from mcore_compat.kernels.experts import ExpertWeights, mix_experts
from mcore_compat.kernels.paged_attention import Pages, paged_attention
from mcore_compat.kernels.pointwise import rms_norm, swiglu
from mcore_compat.kernels.varlen import varlen_attention

Weights = Mapping[str, torch.Tensor]


class Prompts(NamedTuple):
    """The context of a prefill: each token sees the earlier ones of its sequence in the pack."""

    boundaries: torch.Tensor
    max_length: int


def within(weights: Weights, prefix: str) -> Weights:
    """The weights of one submodule, by their names inside it."""
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in weights.items() if name.startswith(start)}


class GQA:
    def __init__(self, weights: Weights, config: Any) -> None:
        self.weights = weights
        self.eps = config.layernorm_epsilon
        self.width = config.kv_channels
        self.scale = config.softmax_scale or self.width**-0.5
        self.centered = config.layernorm_zero_centered_gamma
        self.gated = getattr(config, "attention_output_gate", False)
        self.cache_row = (config.num_query_groups, 2 * self.width)

    def __call__(
        self, x: torch.Tensor, cache: torch.Tensor, at: Placement, context: Prompts | Pages
    ) -> torch.Tensor:
        w = self.weights
        qkv = F.linear(x, w["linear_qkv.weight"], w.get("linear_qkv.bias"))
        norms = w.get("q_layernorm.weight"), w.get("k_layernorm.weight")
        query = write_gqa(qkv, *norms, self.eps, at, cache, self.centered, self.gated)
        if isinstance(context, Prompts):
            key, value = cache[at.slots].chunk(2, dim=-1)
            heads = varlen_attention(query, key, value, *context, scale=self.scale)
        else:
            heads = paged_attention(query, cache, context, self.scale, self.width)
        if self.gated:
            groups = self.cache_row[0]
            gates = qkv.view(len(x), groups, -1)[..., : -2 * self.width].chunk(2, dim=-1)[1]
            heads = heads.reshape(gates.shape) * gates.sigmoid()
        return F.linear(heads.flatten(1), w["linear_proj.weight"])


class MLA:
    """Caches only the latent. Decoding folds the up projection into the query and the output."""

    def __init__(self, weights: Weights, config: Any, scale: float, eps: float) -> None:
        self.weights = weights
        self.scale = scale
        self.eps = eps
        self.heads = config.num_attention_heads
        self.rank = config.kv_lora_rank
        self.widths = [config.qk_head_dim, config.v_head_dim]
        self.cache_row = (1, self.rank + config.qk_pos_emb_head_dim)

    def __call__(
        self, x: torch.Tensor, cache: torch.Tensor, at: Placement, context: Prompts | Pages
    ) -> torch.Tensor:
        w = self.weights
        query = self._query(x).unflatten(1, (self.heads, -1))
        kv = F.linear(x, w["linear_kv_down_proj.weight"])
        rotated = write_mla(query, kv, w["kv_layernorm.weight"], self.eps, at, cache)
        plain, up = query[..., : self.widths[0]], w["linear_kv_up_proj.weight"]
        if isinstance(context, Prompts):
            rows = cache[at.slots]
            expanded = F.linear(rows[:, 0, : self.rank], up).unflatten(1, (self.heads, -1))
            key, value = expanded.split(self.widths, dim=-1)
            key = torch.cat([key, rows[..., self.rank :].expand_as(rotated)], dim=-1)
            query = torch.cat([plain, rotated], dim=-1)
            heads = varlen_attention(query, key, value, *context, scale=self.scale)
        else:
            to_key, to_value = up.unflatten(0, (self.heads, -1)).split(self.widths, dim=1)
            absorbed = (plain.transpose(0, 1) @ to_key).transpose(0, 1)
            query = torch.cat([absorbed, rotated], dim=-1)
            latent = paged_attention(query, cache, context, self.scale, self.rank)
            heads = (latent.transpose(0, 1) @ to_value.mT).transpose(0, 1)
        return F.linear(heads.flatten(1), w["linear_proj.weight"])

    def _query(self, x: torch.Tensor) -> torch.Tensor:
        w = self.weights
        if "linear_q_proj.weight" in w:
            return F.linear(x, w["linear_q_proj.weight"])
        return F.linear(self.compress_query(x), w["linear_q_up_proj.weight"])

    def compress_query(self, x: torch.Tensor) -> torch.Tensor:
        compressed = F.linear(x, self.weights["linear_q_down_proj.weight"])
        return rms_norm(compressed, self.weights["q_layernorm.weight"], self.eps)


class MLP:
    def __init__(self, weights: Weights) -> None:
        self.up = weights["linear_fc1.weight"]
        self.down = weights["linear_fc2.weight"]
        self.gate = weights.get("gate_weight")

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output = F.linear(swiglu(F.linear(x, self.up)), self.down)
        return output if self.gate is None else output * F.linear(x, self.gate).sigmoid()


class Experts:
    def __init__(self, weights: Weights, router: Any) -> None:
        self.router = router
        experts = [f"experts.local_experts.{number}" for number in range(len(router.weight))]
        self.up = ExpertWeights([weights[f"{name}.linear_fc1.weight"] for name in experts])
        self.down = ExpertWeights([weights[f"{name}.linear_fc2.weight"] for name in experts])
        shared = within(weights, "shared_experts")
        self.shared = MLP(shared) if shared else None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        chosen, gates = self.router.choose(self.router.gating(x))
        mixed = mix_experts(x, chosen, gates, self.up, self.down)
        return mixed if self.shared is None else mixed + self.shared(x)
