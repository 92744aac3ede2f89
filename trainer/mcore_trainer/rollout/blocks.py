"""One small forward for each kind of block, on the learner's tensors, with no host sync.

Under tensor parallelism a block returns this rank's term of a sum.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from mcore_compat import process_groups
from mcore_compat.collectives import joined, share_of_sum
from mcore_compat.kernels.cache_write import Placement, write_gqa, write_mla
from mcore_compat.kernels.dsa.attention import sparse_attention
from mcore_compat.kernels.experts import ExpertWeights, mix_experts
from mcore_compat.kernels.linear import linear
from mcore_compat.kernels.paged_attention import Pages, paged_attention
from mcore_compat.kernels.pointwise import rms_norm
from mcore_compat.kernels.varlen import varlen_attention

from ..models.names import Weights, within


class Prompts(NamedTuple):
    """The context of a prefill: each token sees the earlier ones of its sequence in the pack."""

    boundaries: torch.Tensor
    lengths: list[int]
    selection: torch.Tensor | None = None
    """Under DSA, only these rows of the pack."""

    @property
    def max_length(self) -> int:
        return max(self.lengths)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if self.selection is not None:
            return sparse_attention(query, key, value, self.selection, scale)
        return varlen_attention(query, key, value, self.boundaries, self.max_length, scale=scale)


class GQA:
    def __init__(self, weights: Weights, config: Any) -> None:
        self.weights = weights
        self.eps = config.layernorm_epsilon
        self.width = config.kv_channels
        self.scale = config.softmax_scale or self.width**-0.5
        self.centered = config.layernorm_zero_centered_gamma
        self.gated = getattr(config, "attention_output_gate", False)
        self.tp = process_groups().tp
        self.cache_row = (max(config.num_query_groups // self.tp.size(), 1), 2 * self.width)
        self.columns = None
        if (sharers := self.tp.size() // config.num_query_groups) > 1:
            # Ranks that share a key and value each take some of its group's queries and gates.
            weight, (group, share) = weights["linear_qkv.weight"], divmod(self.tp.rank(), sharers)
            columns = torch.arange(len(weight) * sharers, device=weight.device)
            queries, both = (columns + group * len(columns)).tensor_split([-2 * self.width])
            own = queries.view(1 + self.gated, sharers, -1)[:, share]
            self.columns = torch.cat([own.flatten(), both])

    def __call__(
        self, x: torch.Tensor, cache: torch.Tensor, at: Placement, context: Prompts | Pages
    ) -> torch.Tensor:
        w = self.weights
        qkv = linear(x, w["linear_qkv.weight"], w.get("linear_qkv.bias"))
        if self.columns is not None:
            qkv = joined(qkv, self.tp, dim=1).index_select(1, self.columns)
        norms = w.get("q_layernorm.weight"), w.get("k_layernorm.weight")
        query = write_gqa(qkv, *norms, self.eps, at, cache, self.centered, self.gated)
        if isinstance(context, Prompts):
            key, value = cache[at.slots].chunk(2, dim=-1)
            heads = context.attend(query, key, value, self.scale)
        else:
            heads = paged_attention(query, cache, context, self.scale, self.width)
        if self.gated:
            groups = self.cache_row[0]
            gates = qkv.view(len(x), groups, -1)[..., : -2 * self.width].chunk(2, dim=-1)[1]
            heads = heads.reshape(gates.shape) * gates.sigmoid()
        return linear(heads.flatten(1), w["linear_proj.weight"])


def _by_head(x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply each head of `[tokens, heads, width]` by a matrix of its own."""
    torch.bmm(x.transpose(0, 1), weights, out=out.transpose(0, 1))


class MLA:
    """Caches only the latent. Decoding folds the up projection into the query and the output."""

    def __init__(self, weights: Weights, config: Any, scale: float, eps: float) -> None:
        self.weights = weights
        self.scale = scale
        self.eps = eps
        self.tp = process_groups().tp
        self.heads = config.num_attention_heads // self.tp.size()
        self.rank = config.kv_lora_rank
        self.widths = [config.qk_head_dim, config.v_head_dim]
        self.cache_row = (1, self.rank + config.qk_pos_emb_head_dim)

    def __call__(
        self, x: torch.Tensor, cache: torch.Tensor, at: Placement, context: Prompts | Pages
    ) -> torch.Tensor:
        w = self.weights
        query = self._query(x).unflatten(1, (self.heads, -1))
        kv = self._compress(x, w["linear_kv_down_proj.weight"], self.cache_row[1])
        write = partial(write_mla, query, kv, w["kv_layernorm.weight"], self.eps, at, cache)
        up = w["linear_kv_up_proj.weight"]
        if isinstance(context, Prompts):
            write(query)
            latent, tail = cache[at.slots].tensor_split([self.rank], dim=-1)
            expanded = linear(latent[:, 0], up).unflatten(1, (self.heads, -1))
            plain, value = expanded.split(self.widths, dim=-1)
            key = torch.cat([plain, tail.expand(-1, self.heads, -1)], dim=-1)
            heads = context.attend(query, key, value, self.scale)
        else:
            to_key, to_value = up.unflatten(0, (self.heads, -1)).split(self.widths, dim=1)
            write(absorbed := x.new_empty(len(x), self.heads, self.cache_row[1]))
            _by_head(query[..., : self.widths[0]], to_key, absorbed[..., : self.rank])
            latent = paged_attention(absorbed, cache, context, self.scale, self.rank)
            _by_head(latent, to_value.mT, heads := x.new_empty(len(x), self.heads, self.widths[1]))
        return linear(heads.flatten(1), w["linear_proj.weight"])

    def _query(self, x: torch.Tensor) -> torch.Tensor:
        w = self.weights
        if "linear_q_proj.weight" in w:
            return linear(x, w["linear_q_proj.weight"])
        return linear(self.compress_query(x), w["linear_q_up_proj.weight"])

    def compress_query(self, x: torch.Tensor) -> torch.Tensor:
        norm = self.weights["q_layernorm.weight"]
        compressed = self._compress(x, self.weights["linear_q_down_proj.weight"], len(norm))
        return rms_norm(compressed, norm, self.eps)

    def _compress(self, x: torch.Tensor, weight: torch.Tensor, width: int) -> torch.Tensor:
        latent = linear(x, weight)
        return latent if len(weight) == width else joined(latent, self.tp, dim=1)


class MLP:
    def __init__(self, weights: Weights) -> None:
        self.up = weights["linear_fc1.weight"]
        self.down = weights["linear_fc2.weight"]
        self.gate = weights.get("gate_weight")

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output = linear(linear(x, self.up, gated=True), self.down)
        return output if self.gate is None else output * linear(x, self.gate).sigmoid()


class Experts:
    """The ranks of an expert-parallel group must call it together, with equally many tokens.

    Each rank sees all ranks' tokens, but only `at_once` of them at a time, to bound its memory.
    """

    def __init__(self, weights: Weights, router: Any, at_once: int) -> None:
        self.router = router
        self.ep = process_groups().ep
        self.own_at_once = max(at_once // self.ep.size(), 1)
        count = len(router.weight) // self.ep.size()
        self.first = count * self.ep.rank()
        experts = [f"experts.local_experts.{number}" for number in range(count)]
        self.up = ExpertWeights([weights[f"{name}.linear_fc1.weight"] for name in experts])
        self.down = ExpertWeights([weights[f"{name}.linear_fc2.weight"] for name in experts])
        shared = within(weights, "shared_experts")
        self.shared = MLP(shared) if shared else None

    def __call__(self, x: torch.Tensor, routes: list[torch.Tensor]) -> torch.Tensor:
        """Appends its choice of experts to `routes`."""
        chosen, gates = self.router.choose(self.router.gating(x))
        routes.append(chosen)
        chunks = zip(*(y.split(self.own_at_once) for y in (x, chosen, gates)), strict=True)
        outputs = [self._mix(*chunk) for chunk in chunks]
        mixed = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return mixed if self.shared is None else mixed + self.shared(x)

    def _mix(self, x: torch.Tensor, chosen: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        if self.ep.size() == 1:
            return mix_experts(x, chosen, gates, self.up, self.down)
        x, chosen, gates = (joined(y, self.ep) for y in (x, chosen, gates))
        own = mix_experts(x, chosen - self.first, gates, self.up, self.down, partial=True)
        return share_of_sum(own, self.ep)
