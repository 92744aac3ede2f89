"""The second half of a SwiGLU MLP, which keeps only its input for the backward pass."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from .pointwise import swiglu
from .twin import Twin

_BLOCK = 1024


def _gated_linear(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    """`residual + swiglu(x) @ weight.T`, for a contiguous matrix `x`. Differentiable."""
    return torch.addmm(residual, swiglu.reference(x), weight.T)


@triton.jit
def _backward_kernel(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    of_x_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Leaves the activation in place of its gradient."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, 2 * row * WIDTH + columns
    gate = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    up = tl.load(x_ptr + at + WIDTH, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_ptr + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    opening = tl.sigmoid(gate)
    tl.store(of_x_ptr + at, grad * up * opening * (1 + gate * (1 - opening)), inside)
    tl.store(of_x_ptr + at + WIDTH, grad * gate * opening, inside)
    tl.store(grad_ptr + row * WIDTH + columns, gate * opening * up, inside)


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return torch.addmm(residual, swiglu.triton(x), weight.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, activation, width = torch.empty_like(x), grad @ weight, weight.shape[1]
        _backward_kernel[len(x), triton.cdiv(width, _BLOCK)](x, activation, of_x, width, _BLOCK)
        return of_x, grad.T @ activation if ctx.needs_input_grad[1] else None, grad


gated_linear = Twin(_gated_linear, _GatedLinear.apply)
