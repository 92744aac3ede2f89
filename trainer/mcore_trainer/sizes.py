"""Counts what each layer of a model holds, from its config alone. Vectors are left out."""

from __future__ import annotations

from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

from .models.families import config_fields


@dataclass(frozen=True)
class Size:
    """Numbers of values, on one tensor-parallel rank."""

    weights: float = 0
    experts: float = 0
    """Routed experts' weights, before expert parallelism splits them."""
    activations: float = 0
    """Kept for the backward pass, for each token."""
    cache: float = 0
    """For each token of a rollout."""
    state: float = 0
    """For each sequence of a rollout, in fp32."""

    def __add__(self, other: Size) -> Size:
        return Size(*(getattr(self, x.name) + getattr(other, x.name) for x in fields(self)))


def _grouped_query(x: Any, tp: int) -> Size:
    heads, kv = x.num_attention_heads * x.kv_channels, 2 * x.num_query_groups * x.kv_channels
    inputs = heads * (1 + getattr(x, "attention_output_gate", False)) + kv
    weights = x.hidden_size * (inputs + heads)
    return Size(weights / tp, activations=(2 * inputs + heads) / tp, cache=kv / tp)


def _latent(x: Any, tp: int) -> Size:
    """Every rank holds the down projections and the cache in full."""
    heads, latent = x.num_attention_heads, x.kv_lora_rank + x.qk_pos_emb_head_dim
    queries = heads * (x.qk_head_dim + x.qk_pos_emb_head_dim)
    kv, outputs = heads * (x.qk_head_dim + x.v_head_dim), heads * x.v_head_dim
    whole = x.hidden_size * (latent + (x.q_lora_rank or 0))
    split = (x.q_lora_rank or x.hidden_size) * queries + x.kv_lora_rank * kv
    split += outputs * x.hidden_size
    activations = (2 * queries + kv + outputs) / tp
    return Size(whole + split / tp, activations=activations, cache=latent)


def _indexer(x: Any) -> Size:
    width = x.dsa_indexer_head_dim
    per_head = x.q_lora_rank * width + x.hidden_size
    return Size(x.dsa_indexer_n_heads * per_head + x.hidden_size * width, cache=width)


def _delta_net(x: Any, tp: int) -> Size:
    heads = x.linear_num_value_heads
    keys, values = x.linear_num_key_heads * x.linear_key_head_dim, heads * x.linear_value_head_dim
    gates = 2 * keys + values if x.experimental_attention_variant == "gdn2" else 2 * heads
    inputs = 2 * keys + 2 * values + gates
    state = x.linear_key_head_dim * values + (2 * keys + values) * x.linear_conv_kernel_dim
    weights = x.hidden_size * (inputs + values)
    return Size(weights / tp, activations=2 * (inputs + values) / tp, state=state / tp)


def _mlp(x: Any, width: int, tp: int) -> Size:
    return Size(3 * x.hidden_size * width / tp, activations=3 * width / tp)


def _mixture(x: Any, tp: int) -> Size:
    one = _mlp(x, x.moe_ffn_hidden_size, tp)
    routed = Size(
        weights=x.hidden_size * x.num_moe_experts,
        experts=one.weights * x.num_moe_experts,
        activations=(one.activations + 2 * x.hidden_size) * x.moe_router_topk,
    )
    return routed + _mlp(x, x.moe_shared_expert_intermediate_size or 0, tp)


def layer_sizes(hf: Any, tp: int) -> list[Size]:
    """For the transformers config of a language model."""
    x = SimpleNamespace(**config_fields(hf))
    attention = _latent if hasattr(x, "kv_lora_rank") else _grouped_query
    kinds = (getattr(x, f"{k}_freq", [0] * x.num_layers) for k in ("linear_attention", "moe_layer"))
    indexers = getattr(hf, "indexer_types", None) or ["full"] * x.num_layers
    is_sparse = hasattr(x, "dsa_indexer_topk")
    return [
        (_delta_net if is_linear else attention)(x, tp)
        + (_mixture(x, tp) if is_moe else _mlp(x, x.ffn_hidden_size, tp))
        + (_indexer(x) if is_sparse and indexer == "full" else Size())
        + Size(activations=4 * x.hidden_size / tp)
        for is_linear, is_moe, indexer in zip(*kinds, indexers, strict=True)
    ]
