"""A residual sum and its RMSNorm, in one pass forward and one backward."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from .pointwise import launch_rms_norm, rms_norm
from .twin import Twin

_PROGRAMS = 1024


def _add_norm(
    x: torch.Tensor, add: torch.Tensor | None, weight: torch.Tensor, eps: float, centered: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x + add`, or `x` alone, and `rms_norm` of that. Differentiable."""
    total = x if add is None else x + add
    return total, rms_norm.reference(total, weight, eps, centered=centered)


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    of_total_ptr: tl.tensor,
    of_normed_ptr: tl.tensor,
    of_x_ptr: tl.tensor,
    of_weight_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program leaves the weight's gradient from its own rows."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32) + OFFSET
    of_weight = tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        x = tl.load(total_ptr + at, inside, 0.0).to(tl.float32)
        grad = tl.load(of_normed_ptr + at, inside, 0.0).to(tl.float32)
        passed_on = tl.load(of_total_ptr + at, inside, 0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= factor
        of_weight += grad * x
        grad *= weight
        tl.store(
            of_x_ptr + at, passed_on + (grad - x * (tl.sum(grad * x) / WIDTH)) * factor, inside
        )
    tl.store(of_weight_ptr + tl.program_id(0) * WIDTH + columns, of_weight, inside)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        add: torch.Tensor | None,
        weight: torch.Tensor,
        eps: float,
        centered: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x, add = x.contiguous(), None if add is None else add.contiguous()
        total = x if add is None else torch.empty_like(x)
        ctx.save_for_backward(total, weight)
        ctx.rest = eps, float(centered)
        return total, launch_rms_norm(x, weight, eps, add, centered, total)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        (rows, width), of_x = total.shape, torch.empty_like(total)
        terms = total.new_empty(min(rows, _PROGRAMS), width, dtype=torch.float32)
        block = triton.next_power_of_2(width)
        _backward_kernel[(len(terms),)](
            *(total, weight, *(x.contiguous() for x in grads), of_x, terms, rows, *ctx.rest),
            *(width, block),
            num_warps=max(4, min(16, block // 512)),
        )
        return of_x, of_x if ctx.needs_input_grad[1] else None, terms.sum(dim=0), None, None


add_norm = Twin(_add_norm, _AddNorm.apply)
