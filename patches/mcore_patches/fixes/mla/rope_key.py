"""All heads share MLA's RoPE key, so each tensor-parallel rank finds a part of its gradient.

Where the down projection is split, mcore gathers its output as if every rank found all of it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..source import ABSORBED, MLA, upstream

_GATHER = "gather_from_tensor_model_parallel_region"


def _mark(width: int, projection: Any, inputs: Any, output: tuple[Any, Any]) -> None:
    output[0].rope_key_width = width


def _project(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    projection = getattr(self, "linear_kv_down_proj", None)
    if projection is None or self.config.tensor_model_parallel_size == 1:
        return stock(self, *args, **kwargs)
    with projection.register_forward_hook(partial(_mark, self.config.qk_pos_emb_head_dim)):
        return stock(self, *args, **kwargs)


def _gather(stock: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    whole = stock(part, *args, **kwargs)
    if (width := getattr(part, "rope_key_width", 0)) and whole.requires_grad:
        whole.register_hook(partial(_with_key_summed, width))
    return whole


def _with_key_summed(width: int, grad: Any) -> Any:
    import torch

    from mcore_compat import process_groups
    from mcore_compat.collectives import summed

    key = grad[..., -width:].clone(memory_format=torch.contiguous_format)
    return torch.cat([grad[..., :-width], summed(key, process_groups().tp)], dim=-1)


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
        needs=("tensor parallelism with a split down projection",),
        layer=layer,
    )


PATCHES = (
    _patch("mla_rope_key_tp", MLA, "MLASelfAttention", ">=0.12"),
    _patch("dsa_rope_key_tp", ABSORBED, "AbsorbedMLASelfAttention", ">=0.17"),
)
