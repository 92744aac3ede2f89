"""GDN's input projection as two: `in_proj_qkvz`, and the few rows of `in_proj_ba`.

Fused, those rows would share FP8 blocks with the rest, or keep it from filling whole ones.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule

from ..fp8 import without_fp8
from ..local_backend import LayerNormColumnParallelLinear
from ..norms import norm_parameters, normalize
from .layout import gdn_attribute

_FUSED, _LARGE, _SMALL = "in_proj", "in_proj_qkvz", "in_proj_ba"


def is_split(layer: Any) -> bool:
    return isinstance(getattr(layer, _FUSED, None), SplitProjection)


def _without_norm(kind: type) -> type:
    te = sys.modules.get("megatron.core.extensions.transformer_engine")
    if issubclass(kind, LayerNormColumnParallelLinear):
        return ColumnParallelLinear
    if te is not None and getattr(te, "TELayerNormColumnParallelLinear", None) in kind.__mro__:
        return te.TEColumnParallelLinear
    return kind


class SplitProjection(MegatronModule):
    """Takes the place of the class `fused`, and keeps its norm. The GDN layer owns the `parts`."""

    def __init__(
        self, inputs: int, outputs: int, *, fused: type, config: Any, **options: Any
    ) -> None:
        super().__init__(config)
        if options["bias"]:
            raise ValueError("linear_decoupled_in_proj does not support a bias in GDN.")
        kind, small = _without_norm(fused), 2 * config.linear_num_value_heads
        self.has_norm = kind is not fused
        if self.has_norm:
            self.layer_norm_weight, self.layer_norm_bias = norm_parameters(config, inputs)
        self.parts = {_LARGE: kind(inputs, outputs - small, config=config, **options)}
        with without_fp8(config, building=True):
            self.parts[_SMALL] = kind(inputs, small, config=config, **options)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        config = self.config
        if self.has_norm:
            settings = config.layernorm_epsilon, config.layernorm_zero_centered_gamma
            x = normalize(x, self.layer_norm_weight, self.layer_norm_bias, *settings)
        large, _ = self.parts[_LARGE](x)
        with without_fp8(config):
            small, _ = self.parts[_SMALL](x)
        return torch.cat([large, small], dim=-1), None

    def backward_dw(self) -> None:
        for part in self.parts.values():
            part.backward_dw()

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        """With an empty fused weight, which the layer expects. `as_fused_shards` drops it."""
        rows = sum(len(part.weight) for part in self.parts.values())
        name = f"{prefix}weight"
        empty = ShardedTensor.from_rank_offsets(name, torch.empty(rows, 1, device="meta"))
        return super().sharded_state_dict(prefix, *args, **kwargs) | {name: empty}


def as_fused_shards(layer: Any, shards: dict[str, Any], prefix: str) -> None:
    """Store a split layer's shards under the keys of a fused one, so either loads them."""
    keys, values, heads = layer.qk_dim, layer.v_dim, layer.num_value_heads
    sections = {
        _LARGE: {"query": keys, "key": keys, "value": values, "z": values},
        _SMALL: {"beta": heads, "alpha": heads},
    }
    del shards[fused := f"{prefix}{_FUSED}.weight"]
    for part, sizes in sections.items():
        whole = dataclasses.replace(shards[name := f"{prefix}{part}.weight"], key=fused)
        local = [size // layer.tp_size for size in sizes.values()]
        shards[name] = gdn_attribute("_split_tensor_factory")(whole, local, list(sizes), 0)
    if state := shards.get(f"{prefix}{_LARGE}._extra_state"):  # FP8's scaling history, if any.
        state.key = f"{prefix}{_FUSED}._extra_state"
    if state := shards.get(name := f"{prefix}{_SMALL}._extra_state"):
        shards[name] = LocalNonpersistentObject(state.data)


def convert_state(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """Bring the entries of a fused or a split layer, in a state dict, into the layer's own form."""
    fused, large, small = (f"{prefix}{name}." for name in (_FUSED, _LARGE, _SMALL))
    if is_split(layer) and f"{fused}weight" in state:
        parts = state.pop(f"{fused}weight").tensor_split([len(layer.in_proj_qkvz.weight)])
        state[f"{large}weight"], state[f"{small}weight"] = parts
        if f"{fused}_extra_state" in state:
            state[f"{large}_extra_state"] = state.pop(f"{fused}_extra_state")
            state[f"{small}_extra_state"] = layer.in_proj_ba.get_extra_state()
    elif not hasattr(layer, _LARGE) and {f"{large}weight", f"{small}weight"} <= state.keys():
        state[f"{fused}weight"] = torch.cat([state.pop(f"{x}weight") for x in (large, small)])
        if f"{large}_extra_state" in state:
            state[f"{fused}_extra_state"] = state.pop(f"{large}_extra_state")
            state.pop(f"{small}_extra_state", None)
