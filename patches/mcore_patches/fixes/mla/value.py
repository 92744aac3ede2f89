"""From 0.18, packed MLA pads V to the query width for every attention back end.

That halves the speed, and cuDNN 9.14 gives wrong query and key gradients for the padded shape, with
no error. Only flash-attn 2 needs the padding: see `flash`.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..source import MLA, upstream
from .flash import is_te_attention

_PADDER = "_prepare_mla_core_attention_value"


def _prepare(
    prepare: Callable[..., Any], attention: Any, query: Any, value: Any, packed_seq_params: Any
) -> Any:
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    core = attention.core_attention
    pads_for_itself = is_te_attention(core) or isinstance(core, DotProductAttention)
    if pads_for_itself and not attention.cache_mla_latents:
        packed_seq_params = None  # Unpacked input is never padded.
    return prepare(attention, query, value, packed_seq_params)


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _PADDER, _prepare)


PATCHES = (
    Patch(
        name="mla_value_unpadded",
        kind="fix",
        target=MLA,
        gate=Gate(">=0.18", lambda module: hasattr(module, _PADDER)),
        reason="Packed MLA pads V: half the speed, and silently wrong gradients on cuDNN 9.14.",
        install=_install,
        upstream=upstream("0.18.2", MLA),
        needs=("a GPU", "Transformer Engine", "cuDNN 9.14"),
        layer="MLASelfAttention",
    ),
)
