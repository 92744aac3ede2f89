"""The RoPE that mcore uses without Transformer Engine, and for MLA with it too, is slow."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from mcore_compat.probes import defined_in, mentions

from ..engine import Edits, Gate, Patch
from .source import upstream

_TARGET = "megatron.core.models.common.embeddings.rope_utils"
_PACKED, _DENSE = "_apply_rotary_pos_emb_thd", "_apply_rotary_pos_emb_bshd"
_PAIRS = ("multi_latent_attention", "mla_rotary_interleaved")  # Before 0.19, and since.
_KNOWN = {"rotary_interleaved", "mscale", "cp_group", *_PAIRS}


def _packed(
    stock: Callable[..., Any], t: Any, cu_seqlens: Any, freqs: Any, *args: Any, **options: Any
) -> Any:
    import torch
    from megatron.core.parallel_state import get_context_parallel_world_size

    group = options.get("cp_group")
    ranks = get_context_parallel_world_size() if group is None else group.size()
    # Releases differ on what a table as long as the pack means, so that stays their business.
    if args or options.keys() - _KNOWN or ranks != 1 or len(freqs) >= len(t):
        return stock(t, cu_seqlens, freqs, *args, **options)
    options.pop("cp_group", None)
    tokens = torch.arange(len(t), device=t.device, dtype=cu_seqlens.dtype)
    starts = cu_seqlens[torch.searchsorted(cu_seqlens, tokens, right=True) - 1]
    dense = getattr(sys.modules[_TARGET], _DENSE)
    positions = (tokens - starts).clamp_(max=len(freqs) - 1)  # Only padding lies beyond.
    return dense(t.unsqueeze(1), freqs[positions], **options).squeeze(1)


def _dense(stock: Callable[..., Any], t: Any, freqs: Any, *args: Any, **options: Any) -> Any:
    import torch

    plain = not args and not any(options[x] for x in options.keys() - {"mscale", *_PAIRS})
    fits = t.dim() == 4 and t.numel() and freqs.shape == (len(t), 1, 1, t.shape[-1])
    if not (plain and fits and t.is_cuda) or t.element_size() > 4 or freqs.requires_grad:
        return stock(t, freqs, *args, **options)
    if torch.compiler.is_compiling():  # The compiler fuses mcore's own code.
        return stock(t, freqs, **options)
    from mcore_compat.kernels.rope import rope

    pairs = next((options[x] for x in _PAIRS if options.get(x) is not None), False)
    return rope(t, freqs.flatten(1), pairs, options.get("mscale", 1.0))


def _stock_mentions(module: ModuleType, function: str, name: str) -> bool:
    """A speed-up must not stand in for another library's RoPE, such as mcore-bridge's."""
    found = getattr(module, function)
    return defined_in(found, module) and mentions(found, name)


def _loops_over_sequences(module: ModuleType) -> bool:
    return _stock_mentions(module, _PACKED, "tolist")


def _can_fuse(module: ModuleType) -> bool:
    return _stock_mentions(module, _DENSE, "_rotate_half") and find_spec("triton") is not None


def _install_packed(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _PACKED, _packed)


def _install_dense(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _DENSE, _dense)


PATCHES = (
    Patch(
        name="rope_packed",
        kind="speed-up",
        target=_TARGET,
        gate=Gate("<0.20", _loops_over_sequences),
        reason="Unfused RoPE waits for the GPU and then loops over the sequences of a pack.",
        install=_install_packed,
        upstream=upstream("0.18.2", _TARGET),
    ),
    Patch(
        name="rope_fused",
        kind="speed-up",
        target=_TARGET,
        gate=Gate(">=0.12", _can_fuse),
        reason="Unfused RoPE passes over queries and keys many times; on a GPU, once is enough.",
        install=_install_dense,
        upstream=upstream("0.18.2", _TARGET),
        needs=("a GPU", "Triton"),
    ),
)
