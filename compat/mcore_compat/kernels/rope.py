"""RoPE in one pass over the tensor, forward and backward."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from .twin import Twin


def _rope(x: torch.Tensor, angles: torch.Tensor, pairs: bool, scale: float) -> torch.Tensor:
    """Rotate `[length, batch, heads, width]` by `[length, width]` angles; differentiable in `x`.

    Partners lie half a width apart, or with `pairs` side by side. The result has them apart.
    """
    first, second = (x[..., 0::2], x[..., 1::2]) if pairs else x.chunk(2, dim=-1)
    angles = angles[:, None, None]
    straight, turned = torch.cat([first, second], -1), torch.cat([-second, first], -1)
    return ((straight * angles.cos() + turned * angles.sin()) * scale).to(x.dtype)


@triton.jit
def _rope_kernel(
    x_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    position_stride: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    position, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, column = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    inside = (head < HEADS) & (column < HALF)
    low = tl.load(angles_ptr + 2 * position * HALF + column, mask=column < HALF, other=0.0)
    high = tl.load(angles_ptr + (2 * position + 1) * HALF + column, mask=column < HALF, other=0.0)
    source = x_ptr + position * position_stride + batch * batch_stride + head * head_stride
    target = out_ptr + ((position * tl.num_programs(1) + batch) * HEADS + head) * 2 * HALF
    if PAIRS:
        first_at, second_at = 2 * column, 2 * column + 1
    else:
        first_at, second_at = column, column + HALF
    if BACKWARD:
        first = tl.load(source + column, mask=inside).to(tl.float32) * scale
        second = tl.load(source + HALF + column, mask=inside).to(tl.float32) * scale
        tl.store(target + first_at, first * tl.cos(low) + second * tl.sin(high), mask=inside)
        tl.store(target + second_at, second * tl.cos(high) - first * tl.sin(low), mask=inside)
    else:
        first = tl.load(source + first_at, mask=inside).to(tl.float32) * scale
        second = tl.load(source + second_at, mask=inside).to(tl.float32) * scale
        tl.store(target + column, first * tl.cos(low) - second * tl.sin(low), mask=inside)
        tl.store(target + HALF + column, second * tl.cos(high) + first * tl.sin(high), mask=inside)


def _launch(
    x: torch.Tensor, angles: torch.Tensor, pairs: bool, scale: float, backward: bool
) -> torch.Tensor:
    x = x if x.stride(-1) == 1 else x.contiguous()
    length, batch, heads, width = x.shape
    out, sizes = x.new_empty(x.shape), (heads, width // 2)
    _rope_kernel[length, batch](
        *(x, angles, out, float(scale), *x.stride()[:3], *sizes, pairs, backward),
        *map(triton.next_power_of_2, sizes),
        num_warps=1 if heads * width <= 2048 else 4,
    )
    return out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, angles: torch.Tensor, pairs: bool, scale: float
    ) -> torch.Tensor:
        ctx.save_for_backward(angles)
        ctx.options = pairs, scale
        return _launch(x, angles, pairs, scale, backward=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (angles,), (pairs, scale) = ctx.saved_tensors, ctx.options
        return _launch(grad, angles, pairs, scale, backward=True), None, None, None


def _rope_triton(x: torch.Tensor, angles: torch.Tensor, pairs: bool, scale: float) -> torch.Tensor:
    return _Rope.apply(x, angles.float().contiguous(), pairs, scale)


rope = Twin(_rope, _rope_triton)
