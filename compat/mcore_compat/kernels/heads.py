"""From mcore's fused QKV projection to attention's inputs, in one pass forward and one backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .twin import Twin


def _split_heads(
    qkv: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    turns: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """Queries and keys, normalised and rotated, and a view of the values.

    `qkv` is `[tokens, groups, queries + 2, width]`. `turns` is `[tokens, width]`, in fp32: the
    cosines, and then the sines. Differentiable.
    """
    cos, sin = turns[:, None].chunk(2, dim=-1)

    def place(x: torch.Tensor, norm: torch.Tensor | None) -> torch.Tensor:
        x = x.float() if norm is None else F.rms_norm(x.float(), norm.shape, norm.float(), eps)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)

    query, key = place(qkv[:, :, :-2].flatten(1, 2), q_norm), place(qkv[:, :, -2], k_norm)
    return query, key, qkv[:, :, -1]


@triton.jit
def _tile(
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The first halves of `COUNT` heads of each group: where they lie fused, and where apart."""
    head, column = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    fused = (head // COUNT * (QUERIES + 2) + FIRST + head % COUNT) * 2 * HALF + column
    return fused, head * 2 * HALF + column, (head < GROUPS * COUNT) & (column < HALF), column


@triton.jit
def _halves(ptr: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first, second = tl.load(ptr, mask, 0.0), tl.load(ptr + HALF, mask, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _forward_kernel(
    qkv_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    fused, apart, inside, column = _tile(
        FIRST, COUNT, GROUPS, QUERIES, HALF, BLOCK_HEADS, BLOCK_HALF
    )
    first, second = _halves(
        qkv_ptr + token * GROUPS * (QUERIES + 2) * 2 * HALF + fused, inside, HALF
    )
    if norm_ptr is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        low, high = _halves(norm_ptr + column, column < HALF, HALF)
        first, second = first * factor * low, second * factor * high
    cos, sin = _halves(turns_ptr + token * 2 * HALF + column, column < HALF, HALF)
    first, second = first * cos - second * sin, second * cos + first * sin
    out = out_ptr + token * GROUPS * COUNT * 2 * HALF + apart
    tl.store(out, first, inside)
    tl.store(out + HALF, second, inside)


@triton.jit
def _backward_kernel(
    qkv_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    of_qkv_ptr: tl.tensor,
    of_norm_ptr: tl.tensor,
    eps: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    fused, apart, inside, column = _tile(
        FIRST, COUNT, GROUPS, QUERIES, HALF, BLOCK_HEADS, BLOCK_HALF
    )
    fused += token * GROUPS * (QUERIES + 2) * 2 * HALF
    first, second = _halves(grad_ptr + token * GROUPS * COUNT * 2 * HALF + apart, inside, HALF)
    if turns_ptr is not None:
        cos, sin = _halves(turns_ptr + token * 2 * HALF + column, column < HALF, HALF)
        first, second = first * cos + second * sin, second * cos - first * sin
    if norm_ptr is not None:
        x, y = _halves(qkv_ptr + fused, inside, HALF)
        factor = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + eps)[:, None]
        x, y = x * factor, y * factor
        of_norm = of_norm_ptr + token * 2 * HALF + column
        tl.store(of_norm, tl.sum(first * x, 0)[None, :], column < HALF)
        tl.store(of_norm + HALF, tl.sum(second * y, 0)[None, :], column < HALF)
        low, high = _halves(norm_ptr + column, column < HALF, HALF)
        first, second = first * low, second * high
        along = (tl.sum(first * x + second * y, 1) / (2 * HALF))[:, None]
        first, second = (first - x * along) * factor, (second - y * along) * factor
    tl.store(of_qkv_ptr + fused, first, inside)
    tl.store(of_qkv_ptr + fused + HALF, second, inside)


def _sizes(shape: torch.Size) -> list[tuple[int, ...]]:
    """The kernels' constants for queries, keys and values."""
    _, groups, heads, width = shape
    queries, half, block = heads - 2, width // 2, triton.next_power_of_2
    return [
        (first, count, groups, queries, half, block(groups * count), block(half))
        for first, count in ((0, queries), (queries, 1), (queries + 1, 1))
    ]


def _warps(sizes: tuple[int, ...]) -> int:
    return max(1, min(8, sizes[-2] * sizes[-1] // 512))


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: torch.Tensor,
        q_norm: torch.Tensor | None,
        k_norm: torch.Tensor | None,
        eps: float,
        turns: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.save_for_backward(None if q_norm is None and k_norm is None else qkv, q_norm, k_norm)
        ctx.rest = qkv.shape, eps, turns
        outputs = []
        for sizes, norm in zip(_sizes(qkv.shape), (q_norm, k_norm), strict=False):
            outputs.append(out := qkv.new_empty(len(qkv), qkv.shape[1] * sizes[1], qkv.shape[3]))
            _forward_kernel[(len(qkv),)](
                qkv, norm, turns, out, eps, *sizes, num_warps=_warps(sizes)
            )
        return *outputs, qkv[:, :, -1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (qkv, q_norm, k_norm), (shape, eps, turns) = ctx.saved_tensors, ctx.rest
        of_qkv, of_norms = grads[0].new_empty(shape), []
        parts = (q_norm, turns), (k_norm, turns), (None, None)
        for sizes, part, grad in zip(_sizes(shape), parts, grads, strict=True):
            terms = None if part[0] is None else torch.empty_like(turns)
            _backward_kernel[(shape[0],)](
                qkv, *part, grad.contiguous(), of_qkv, terms, eps, *sizes, num_warps=_warps(sizes)
            )
            of_norms.append(None if terms is None else terms.sum(dim=0))
        return of_qkv, *of_norms, None


split_heads = Twin(_split_heads, _SplitHeads.apply)
