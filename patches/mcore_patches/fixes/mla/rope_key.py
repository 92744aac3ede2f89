"""All heads share MLA's RoPE key, so each tensor-parallel rank finds a part of its gradient.

mcore sums those parts only where the down projection is whole and the sequence is split.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..source import ABSORBED, MLA, upstream
from ..temporary import temporarily

_GATHER = "gather_from_tensor_model_parallel_region"


def _watch(layer: Any, latent: Any) -> None:
    """`latent` comes from the down projection, and if it is whole it ends in the RoPE key."""
    config = layer.config
    add_up = partial(_with_key_summed, layer)
    if latent.shape[-1] != config.kv_lora_rank + config.qk_pos_emb_head_dim:
        latent.hook_after_gather = add_up
    elif latent.requires_grad and not config.sequence_parallel:
        latent.register_hook(add_up)


def _fused_down_projection(layer: Any, project: Callable[..., Any], *args: Any) -> Any:
    query, latent = project(*args)
    _watch(layer, latent)
    return query, latent


def _project(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.config.tensor_model_parallel_size == 1 or not self.config.qk_pos_emb_head_dim:
        return stock(self, *args, **kwargs)
    if projection := getattr(self, "linear_kv_down_proj", None):
        watching = projection.register_forward_hook(lambda _, __, output: _watch(self, output[0]))
    elif not hasattr(self, "_qkv_down_projection"):
        return stock(self, *args, **kwargs)
    else:
        fused = partial(_fused_down_projection, self, self._qkv_down_projection)
        watching = temporarily(self, _qkv_down_projection=fused)
    with watching:
        return stock(self, *args, **kwargs)


def _gather(stock: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    whole = stock(part, *args, **kwargs)
    if (hook := getattr(part, "hook_after_gather", None)) and whole.requires_grad:
        whole.register_hook(hook)
    return whole


def _with_key_summed(layer: Any, grad: Any) -> Any:
    import torch

    from mcore_compat import process_groups
    from mcore_compat.collectives import summed

    width = layer.config.qk_pos_emb_head_dim
    group = getattr(layer, "tp_group", None) or process_groups().tp
    key = grad[..., -width:].clone(memory_format=torch.contiguous_format)
    return torch.cat([grad[..., :-width], summed(key, group)], dim=-1)


def _patch(name: str, target: str, layer: str, releases: str) -> Patch:
    def does_not_sum(module: ModuleType) -> bool:
        body = inspect.getsource(getattr(module, layer).get_query_key_value_tensors)
        return _GATHER in body and "copy_to_tensor_model_parallel_region" not in body

    def install(module: ModuleType, edits: Edits) -> None:
        edits.wrap(getattr(module, layer), "get_query_key_value_tensors", _project)
        edits.wrap(module, _GATHER, _gather, only_here=True)

    return Patch(
        name=name,
        kind="fix",
        target=target,
        gate=Gate(releases, does_not_sum),
        reason="Under tensor parallelism, the RoPE key silently gets part of its gradient.",
        install=install,
        upstream=upstream("0.21.0", target),
        needs=("tensor parallelism",),
        layer=layer,
    )


PATCHES = (
    _patch("mla_rope_key_tp", MLA, "MLASelfAttention", ">=0.12"),
    _patch("dsa_rope_key_tp", ABSORBED, "AbsorbedMLASelfAttention", ">=0.17"),
)
