"""The layers as formulas in plain PyTorch: one sequence, `[tokens, hidden]`, and nothing of mcore.

Weights go by the names of `mcore_compat.named_weights`. Of a config, only sizes are read.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]


def _norm(x: Tensor, weight: Tensor, config: Any) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + config.layernorm_epsilon).rsqrt() * weight


def _rope(x: Tensor, base: float) -> Tensor:
    """Turns each pair of neighbouring channels of `[tokens, heads, width]`."""
    speeds = base ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    angles = torch.arange(len(x))[:, None, None] * speeds
    cos, sin, even, odd = angles.cos(), angles.sin(), x[..., 0::2], x[..., 1::2]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], dim=-1)


def mla(config: Any, weights: Weights, x: Tensor, chosen: Tensor | None = None) -> Tensor:
    """Causal multi-latent attention. `chosen[query, key]` narrows it to those pairs."""

    def expand(name: str, latent: Tensor) -> Tensor:
        latent = _norm(latent, weights[f"{name}_layernorm.weight"], config)
        heads = F.linear(latent, weights[f"linear_{name}_up_proj.weight"])
        return heads.unflatten(1, (config.num_attention_heads, -1))

    width, rank = config.qk_head_dim, config.kv_lora_rank
    query = expand("q", F.linear(x, weights["linear_q_down_proj.weight"]))
    compressed = F.linear(x, weights["linear_kv_down_proj.weight"])
    key, value = expand("kv", compressed[:, :rank]).split([width, config.v_head_dim], dim=-1)
    query_tail = _rope(query[..., width:], config.rotary_base)
    key_tail = _rope(compressed[:, None, rank:], config.rotary_base)[:, 0]
    scores = torch.einsum("qhd,khd->hqk", query[..., :width], key)
    scores = (scores + torch.einsum("qhd,kd->hqk", query_tail, key_tail)) / query.shape[-1] ** 0.5
    visible = (torch.ones(len(x), len(x), dtype=torch.bool) if chosen is None else chosen).tril()
    shares = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    output = torch.einsum("hqk,khd->qhd", shares, value)
    return F.linear(output.flatten(1), weights["linear_proj.weight"])


def recurrence(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, erase: Tensor, write: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta rule's outputs and last state, from `[tokens, heads, width or 1]` tensors."""
    state, outputs = key.new_zeros(*key.shape[1:], value.shape[-1]), []
    for q, k, v, g, b, w in zip(query, key, value, decay, erase, write, strict=True):
        state = state * g.exp()[..., None]
        update = w * v - (state * (b * k)[..., None]).sum(1)
        state = state + k[..., None] * update[:, None]
        outputs.append((state * q[..., None]).sum(1))
    return torch.stack(outputs), state


def unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def gdn(config: Any, weights: Weights, x: Tensor) -> Tensor:
    """Gated DeltaNet, with the norm of its input."""
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    x = _norm(x, weights["in_proj.layer_norm_weight"], config)
    projected = F.linear(x, weights["in_proj.weight"])
    qkv, gate, beta, rate = projected.split([2 * keys + values, values, heads, heads], dim=1)
    taps = weights["conv1d.weight"][:, 0]
    windows = F.pad(qkv, (0, 0, taps.shape[1] - 1, 0)).unfold(0, taps.shape[1], 1)
    q, k, v = F.silu((windows * taps).sum(-1)).split([keys, keys, values], dim=1)
    q, k = (
        unit(y.unflatten(1, (key_heads, -1))).repeat_interleave(heads // key_heads, 1)
        for y in (q, k)
    )
    decay = -weights["A_log"].exp() * F.softplus(rate + weights["dt_bias"])
    q, v, beta = q / q.shape[-1] ** 0.5, v.unflatten(1, (heads, -1)), beta.sigmoid()[..., None]
    output, _ = recurrence(q, k, v, decay[..., None], beta, beta)
    output = _norm(output, weights["out_norm.weight"], config).flatten(1) * F.silu(gate)
    return F.linear(output, weights["out_proj.weight"])
