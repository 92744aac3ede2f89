"""Attention within each sequence of a pack, on PyTorch's own kernels wherever they fit."""

from __future__ import annotations

from importlib.util import find_spec
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..transfers import sent
from .hardware import takes_large_tiles

_HAS_TRITON = find_spec("triton") is not None
_FLASH_MAX_WIDTH = 256
_LONG = 2048  # Above this, a sequence repays a launch of cuDNN for it alone.
_ALONE = 1536  # Once a pack is split anyway, so does this length.
_LENGTH_STEP = 512  # cuDNN builds a plan for each shape, so lengths are rounded up.


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    max_length: int,
    *,
    scale: float,
    causal: bool = True,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Self-attention over `[tokens, heads, width]` tensors; differentiable.

    `boundaries` runs from 0 to the token count. Keys and values may have fewer heads than the
    query, and values may be narrower.
    """
    # FlashAttention would leave tokens past the last boundary, and their gradients, unwritten.
    torch._assert_async(boundaries[-1] == len(query), "cu_seqlens must end at the token count")
    if not _flash_fits(query, value):
        return _by_length(query, key, value, boundaries, scale, causal, dropout)
    if causal and max_length > _LONG and _cudnn_is_faster(query, key, value):
        lengths = boundaries.diff().tolist()
        if max(lengths) > _LONG:
            return _long_ones_apart(query, key, value, lengths, scale, dropout)
    unpadded = _HAS_TRITON and _is_mla(query, key, value) and takes_large_tiles(query)
    if causal and unpadded and not dropout:
        from .flash import CausalAttention, Segments

        segments = Segments.apart(boundaries, max_length)
        return CausalAttention.apply(query, key, value, segments, scale)
    return _flash(query, key, value, boundaries, max_length, scale, causal, dropout)


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    max_length: int,
    scale: float,
    causal: bool,
    dropout: float,
) -> torch.Tensor:
    width, boundaries = value.shape[-1], boundaries.int()
    if width < query.shape[-1]:
        value = F.pad(value, (0, query.shape[-1] - width))
    # The operator behind torch.nn.attention.varlen, which older releases of torch lack.
    output, *_ = torch.ops.aten._flash_attention_forward(
        *(query, key, value, boundaries, boundaries, max_length, max_length),
        dropout_p=dropout,
        is_causal=causal,
        return_debug_mask=False,
        scale=scale,
    )
    return output if output.shape[-1] == width else output[..., :width]


def _flash_fits(query: torch.Tensor, value: torch.Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and width % 8 == 0
        and value.shape[-1] <= width <= _FLASH_MAX_WIDTH
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _is_mla(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    return (query.shape[-1], value.shape[-1]) == (192, 128) and query.shape == key.shape


def _cudnn_is_faster(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    return (
        _is_mla(query, key, value)
        and torch.cuda.get_device_capability(query.device) >= (9, 0)
        and torch.backends.cuda.cudnn_sdp_enabled()
        and (torch.backends.cudnn.version() or 0) >= 91100
        and not torch.are_deterministic_algorithms_enabled()
        and not torch.cuda.is_current_stream_capturing()
    )


def _long_ones_apart(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    scale: float,
    dropout: float,
) -> torch.Tensor:
    """Causal attention: cuDNN for each long sequence, FlashAttention for the runs between."""
    runs: list[list[int]] = []
    for length in filter(None, lengths):
        if runs and max(length, runs[-1][0]) < _ALONE:
            runs[-1].append(length)
        else:
            runs.append([length])
    outputs = []
    parts = (x.split([sum(run) for run in runs]) for x in (query, key, value))
    for run, q, k, v in zip(runs, *parts, strict=True):
        if run[0] < _ALONE:
            within = sent(torch.tensor([0, *accumulate(run)]), query.device)
            outputs.append(_flash(q, k, v, within, max(run), scale, True, dropout))
            continue
        if extra := -run[0] % _LENGTH_STEP:
            q, k, v = (F.pad(x, (0, 0, 0, 0, 0, extra)) for x in (q, k, v))
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], True):
            output = F.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, is_causal=True, scale=scale
            )
        output = output.transpose(1, 2).squeeze(0)
        outputs.append(output[: run[0]] if extra else output)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _by_length(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    boundaries: torch.Tensor,
    scale: float,
    causal: bool,
    dropout: float,
) -> torch.Tensor:
    """One batched call for each distinct length."""
    lengths = boundaries.diff().long()
    token_lengths, order = lengths.repeat_interleave(lengths).sort(stable=True)
    distinct, counts = (x.tolist() for x in token_lengths.unique_consecutive(return_counts=True))
    groups = (x.index_select(0, order).split(counts) for x in (query, key, value))
    outputs = []
    for length, *tensors in zip(distinct, *groups, strict=True):
        q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in tensors)
        output = F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=causal, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, order.argsort())
