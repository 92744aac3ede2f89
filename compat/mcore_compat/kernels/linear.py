"""A linear layer on the few rows of a decoding step, which is bound by reading its weight."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .hardware import takes_large_tiles
from .overlap import overlapping, take_turn
from .pointwise import swiglu
from .tiles import block
from .twin import Twin

MAX_ROWS = [32]
TILES = [16, 128, 4, 4]
_LINE = tl.constexpr(64)  # Elements to a cache line.


def _linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False
) -> torch.Tensor:
    """`F.linear` of a contiguous matrix and, if `gated`, `swiglu` of that. Not differentiable."""
    out = F.linear(x, weight, bias)
    return swiglu(out) if gated else out


@triton.jit
def _prefetch(start: tl.tensor, count: tl.tensor, THREADS: tl.constexpr) -> None:
    """Ask for `count` elements to be brought into the L2 cache."""
    for first in range(0, count, THREADS * _LINE):
        line = start + tl.minimum(first + tl.arange(0, THREADS) * _LINE, count - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [line], tl.int32, False, 1
        )


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each warp sums a part of K. With GATED, weight rows alternate between its two halves."""
    COLUMNS: tl.constexpr = BLOCK_N // (1 + GATED)
    first = tl.program_id(0).to(tl.int64) * COLUMNS
    if OVERLAP:
        for half in tl.static_range(1 + GATED):
            count = tl.minimum(COLUMNS, N - first) * K
            _prefetch(weight_ptr + (half * N + first) * K, count, 32 * WARPS)
    take_turn(OVERLAP)
    row, lane = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    source = tl.minimum(first + lane // (1 + GATED), N - 1) + lane % (1 + GATED) * N
    part = tl.arange(0, WARPS)[:, None, None] * BLOCK_K
    across, down = part + tl.arange(0, BLOCK_K), part + tl.arange(0, BLOCK_K)[:, None]
    totals = tl.zeros([WARPS, BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, K, WARPS * BLOCK_K):
        inside = (row < rows)[:, None] & (k + across < K)
        x = tl.load(x_ptr + row[:, None] * K + k + across, inside, 0.0)
        weight = tl.load(weight_ptr + source * K + k + down, k + down < K, 0.0)
        totals = tl.dot(x, weight, totals, input_precision="ieee")
    total = tl.sum(totals, axis=0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + source).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, BLOCK_M, COLUMNS, 2))
        total = gate * tl.sigmoid(gate) * up
    column = first + tl.arange(0, COLUMNS)
    tl.store(out_ptr + row[:, None] * N + column, total, (row < rows)[:, None] & (column < N))


def launch(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
) -> torch.Tensor:
    (rows, k), n = x.shape, len(weight) // (1 + gated)
    out, (block_n, block_k, warps, stages) = x.new_empty(rows, n), TILES
    block_k = block_k * 16 // block(rows)
    _linear_kernel[(triton.cdiv(n * (1 + gated), block_n),)](
        *(x, weight, bias, out, rows, n, k, int(gated), block(rows), block_n, block_k, warps),
        num_warps=warps,
        num_stages=stages,
        **overlapping(x),
    )
    return out


def _linear_triton(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False
) -> torch.Tensor:
    fits = len(x) <= MAX_ROWS[0] and takes_large_tiles(x)
    return (launch if fits else _linear)(x.contiguous(), weight, bias, gated)


linear = Twin(_linear, _linear_triton)
