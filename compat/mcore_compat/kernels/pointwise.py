"""The norm and the activation of a decoding step. Not differentiable."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .chain import chained, link
from .twin import Twin


def _rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    add: torch.Tensor | None = None,
    centered: bool = False,
) -> torch.Tensor:
    """RMSNorm of the rows of contiguous `x`, after `x += add` where that is given.

    A `centered` weight holds its distance from 1.
    """
    if add is not None:
        x += add
    return F.rms_norm(x.float(), weight.shape, weight.float() + centered, eps).to(x.dtype)


@triton.jit
def _rms_norm_kernel(
    x_ptr: tl.tensor,
    add_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32) + OFFSET
    if add_ptr is not None:
        total = x + tl.load(add_ptr + at, mask=inside, other=0.0).to(tl.float32)
        rounded = total.to(x_ptr.dtype.element_ty)
        tl.store(sum_ptr + at, rounded, mask=inside)
        x = rounded.to(tl.float32)
    tl.store(out_ptr + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, mask=inside)


def launch_rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    add: torch.Tensor | None = None,
    centered: bool = False,
    total: torch.Tensor | None = None,
) -> torch.Tensor:
    """`total` takes the sum in place of `x`."""
    rows, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _rms_norm_kernel[(rows,)](
        *(x, add, x if total is None else total, weight, out, eps, float(centered), width, block),
        num_warps=8 if block > 2048 else 4,
        **chained(x),
    )
    return out


rms_norm = Twin(_rms_norm, launch_rms_norm)


def _swiglu(x: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up, where each row of contiguous `x` is the gate followed by the up half."""
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


@triton.jit
def _swiglu_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(x_ptr + 2 * row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(x_ptr + (2 * row + 1) * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def _swiglu_triton(x: torch.Tensor) -> torch.Tensor:
    rows, width, block = len(x), x.shape[1] // 2, 1024
    out = x.new_empty(rows, width)
    _swiglu_kernel[rows, triton.cdiv(width, block)](x, out, width, block, **chained(x))
    return out


swiglu = Twin(_swiglu, _swiglu_triton)
