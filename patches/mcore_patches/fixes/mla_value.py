"""From 0.18, packed MLA pads V to the query width for every attention back end.

Only flash-attn 2 needs that, and newer Transformer Engine pads for it by itself. cuDNN 9.14 gives
wrong query and key gradients for the padded shape, with no error.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..engine import Edits, Gate, Patch
from .source import upstream

_TARGET = "megatron.core.transformer.multi_latent_attention"
_PADDER = "_prepare_mla_core_attention_value"
_TE_ATTENTION = "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention"


def _pads_needlessly(module: ModuleType) -> bool:
    return hasattr(module, _PADDER) and hasattr(sys.modules.get(_TE_ATTENTION), "_pad_qkv_head_dim")


def _prepare(
    prepare: Callable[..., Any], attention: Any, query: Any, value: Any, packed_seq_params: Any
) -> Any:
    goes_to_te = isinstance(
        attention.core_attention, sys.modules[_TE_ATTENTION].DotProductAttention
    )
    if goes_to_te and not attention.cache_mla_latents:
        packed_seq_params = None  # Unpacked input is never padded.
    return prepare(attention, query, value, packed_seq_params)


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _PADDER, _prepare)


PATCHES = (
    Patch(
        name="mla_value_unpadded",
        kind="fix",
        target=_TARGET,
        gate=Gate(">=0.18", _pads_needlessly),
        reason="Packed MLA pads V, which silently gives wrong gradients on cuDNN 9.14.",
        install=_install,
        upstream=upstream("0.18.2", _TARGET),
        needs=("a GPU", "Transformer Engine", "cuDNN 9.14"),
        layer="MLASelfAttention",
    ),
)
