"""flash-attn 2 under Transformer Engine (TE) takes neither a narrower V nor padding in a pack.

Both are met at the call of TE's attention, which every MLA class reaches, and only where TE has no
better back end. The choice of back end stays with TE and the user.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..source import MLA, upstream
from ..temporary import temporarily

logger = logging.getLogger(__name__)

_EXTENSION = "megatron.core.extensions.transformer_engine"
_TE_ATTENTION = "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention"
_TE_CHOICE = "transformer_engine.pytorch.attention.dot_product_attention.utils"
_SWITCHES = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN")


def _has_te(module: ModuleType) -> bool:
    return _TE_CHOICE in sys.modules


def _te_does_not_pad(module: ModuleType) -> bool:
    return _has_te(module) and not hasattr(sys.modules[_TE_ATTENTION], "_pad_qkv_head_dim")


def is_te_attention(core: object) -> bool:
    te = sys.modules.get(_TE_ATTENTION)
    return te is not None and isinstance(core, te.DotProductAttention)


@cache
def _ask_te(switches: tuple[str | None, ...], **call: Any) -> bool:
    choice = sys.modules[_TE_CHOICE]
    flash, cudnn, _ = choice.get_attention_backend(choice.AttentionParams(**call))[-1]
    return bool(flash or cudnn)


def _has_fast_kernel(core: Any, query: Any, key: Any, value_width: int, **call: Any) -> bool:
    """Whether flash-attn or cuDNN would take causal attention of this kind."""
    packed = query.dim() == 3
    return _ask_te(
        tuple(map(os.environ.get, _SWITCHES)),
        qkv_dtype=query.dtype,
        qkv_layout="thd_thd_thd" if packed else "sbhd_sbhd_sbhd",
        attn_mask_type="padding_causal" if packed else "causal",
        window_size=(-1, 0),
        core_attention_bias_shape=None,  # TE's default is a shape, which rules flash-attn out.
        num_heads=query.shape[-2],
        num_gqa_groups=key.shape[-2],
        head_dim_qk=query.shape[-1],
        head_dim_v=value_width,
        attention_dropout=core.attention_dropout,
        deterministic=core.deterministic,
        is_training=core.training,
        **call,
    )


def _pad_value(
    stock: Callable[..., Any], self: Any, query: Any, key: Any, value: Any, *args: Any, **kw: Any
) -> Any:
    import torch.nn.functional as F

    width, narrow = query.shape[-1], value.shape[-1]
    if (
        narrow >= width
        or _has_fast_kernel(self, query, key, narrow)
        or not _has_fast_kernel(self, query, key, width)
    ):
        return stock(self, query, key, value, *args, **kw)
    with temporarily(self, hidden_size_per_attention_head_v=width):
        output = stock(self, query, key, F.pad(value, (0, width - narrow)), *args, **kw)
    return output.unflatten(-1, (-1, width))[..., :narrow].flatten(-2)


def _fold_padding(
    stock: Callable[..., Any], self: Any, query: Any, key: Any, value: Any, *args: Any, **kw: Any
) -> Any:
    """Padding follows its sequence, so under a causal mask it may pass for part of it."""
    params = kw.get("packed_seq_params")
    causal = "causal" in getattr(kw.get("attn_mask_type"), "name", "")
    padded = getattr(params, "cu_seqlens_q_padded", None)
    if (
        causal
        and params is not None
        and padded is not None
        and padded is not params.cu_seqlens_q
        and self.attention_type == "self"
        and not _has_fast_kernel(self, query, key, value.shape[-1], pad_between_seqs=True)
    ):
        longest = int(padded.diff().max())
        changes = {
            **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_kv_padded"], padded),
            **dict.fromkeys(["max_seqlen_q", "max_seqlen_kv"], longest),
            **({"pad_between_seqs": False} if hasattr(params, "pad_between_seqs") else {}),
        }
        kw["packed_seq_params"] = dataclasses.replace(params, **changes)
    return stock(self, query, key, value, *args, **kw)


@cache
def _advise() -> None:
    logger.warning(
        "flash-attn is forced, so MLA pads V from 128 to 192. With attention_backend=auto and "
        "NVTE_FUSED_ATTN unset, cuDNN needs no padding: on an H200 its attention is about twice "
        "as fast."
    )


def _init(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    import torch

    stock(self, *args, **kwargs)
    backend = getattr(self.config.attention_backend, "name", self.config.attention_backend)
    switches = [os.environ.get(name, "1") for name in _SWITCHES]
    if (
        is_te_attention(self.core_attention)
        and (backend == "flash" or switches == ["1", "0"])
        and (self.q_head_dim, self.config.v_head_dim) == (192, 128)
        and torch.cuda.get_device_capability() >= (9, 0)
        and not sys.modules[_TE_CHOICE].FlashAttentionUtils.v3_is_installed
    ):
        _advise()


def _around_te_attention(around: Callable[..., Any]) -> Callable[[ModuleType, Edits], None]:
    return lambda _, edits: edits.wrap(
        sys.modules[_EXTENSION].TEDotProductAttention, "forward", around
    )


_NEEDS = ("a GPU", "Transformer Engine", "flash-attn 2")

PATCHES = (
    Patch(
        name="mla_value_flash",
        kind="fix",
        target=MLA,
        gate=Gate(">=0.12", _te_does_not_pad),
        reason="An older Transformer Engine has no back end for MLA where only flash-attn can run.",
        install=_around_te_attention(_pad_value),
        upstream=upstream("0.16.1", MLA),
        needs=(*_NEEDS, "a Transformer Engine that does not pad V"),
        layer="MLASelfAttention",
    ),
    Patch(
        name="flash_padded_pack",
        kind="fix",
        target=MLA,
        gate=Gate(">=0.12", _has_te),
        reason="With flash-attn forced, a pack with alignment padding finds no back end.",
        install=_around_te_attention(_fold_padding),
        upstream=upstream("0.18.2", _EXTENSION),
        needs=_NEEDS,
        layer=f"{_EXTENSION}:TEDotProductAttention",
    ),
    Patch(
        name="mla_flash_advice",
        kind="option",
        target=MLA,
        gate=Gate(">=0.12", _has_te),
        reason="Forcing flash-attn halves the speed of MLA's attention; one log line says so.",
        install=lambda module, edits: edits.wrap(module.MultiLatentAttention, "__init__", _init),
        upstream=upstream("0.18.2", MLA),
        needs=_NEEDS,
    ),
)
