"""Attention within each sequence of a pack, on PyTorch's own kernels."""

from __future__ import annotations

import torch
import torch.nn.functional as F

_FLASH_MAX_WIDTH = 256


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
    width = value.shape[-1]
    if width < query.shape[-1]:
        value = F.pad(value, (0, query.shape[-1] - width))
    boundaries = boundaries.int()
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
