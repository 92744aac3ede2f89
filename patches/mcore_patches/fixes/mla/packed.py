"""On packed input, early MLA keeps the batch axis, and ignores alignment padding in RoPE."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions

from ...engine import Edits, Gate, Patch
from ..source import MLA, upstream


def _rotate(rotate: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("cu_seqlens") is None or x.dim() == 3:
        return rotate(x, *args, **kwargs)
    return rotate(x.squeeze(1), *args, **kwargs).unsqueeze(1)


def _project(
    project: Callable[..., Any],
    self: Any,
    hidden_states: Any,
    key_value_states: Any = None,
    position_ids: Any = None,
    packed_seq_params: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    tensors = project(
        self, hidden_states, key_value_states, position_ids, packed_seq_params, *args, **kwargs
    )
    return tensors if packed_seq_params is None else tuple(x.squeeze(1) for x in tensors)


def _rotate_padded(
    project: Callable[..., Any],
    self: Any,
    hidden_states: Any,
    key_value_states: Any = None,
    position_ids: Any = None,
    packed_seq_params: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (params := packed_seq_params) is not None:
        padded = {x: getattr(params, f"{x}_padded") for x in ("cu_seqlens_q", "cu_seqlens_kv")}
        params = dataclasses.replace(params, **{k: v for k, v in padded.items() if v is not None})
    return project(self, hidden_states, key_value_states, position_ids, params, *args, **kwargs)


def ignores_padding(module: ModuleType) -> bool:
    return not mentions(module.MLASelfAttention.get_query_key_value_tensors, "cu_seqlens_q_padded")


def _install_padded(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.MLASelfAttention, "get_query_key_value_tensors", _rotate_padded)


def _keeps_batch_axis(module: ModuleType) -> bool:
    return not mentions(module.MLASelfAttention.get_query_key_value_tensors, "squeeze")


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, "apply_rotary_pos_emb", _rotate, only_here=True)
    edits.wrap(module.MLASelfAttention, "get_query_key_value_tensors", _project)


PATCHES = (
    Patch(
        name="mla_packed_shape",
        kind="fix",
        target=MLA,
        gate=Gate("<0.13", _keeps_batch_axis),
        reason="MLA on packed sequences fails with a shape error in RoPE.",
        install=_install,
        upstream=upstream("0.12.3", MLA),
        layer="MLASelfAttention",
    ),
    Patch(
        name="mla_packed_padding",
        kind="fix",
        target=MLA,
        gate=Gate("<0.14", ignores_padding),
        reason="MLA's RoPE ignores the alignment padding of a pack.",
        install=_install_padded,
        upstream=upstream("0.13.1", MLA),
        layer="MLASelfAttention",
    ),
)
