"""Decoding's linear layers. With few rows, cuBLAS spends most of its time starting up.

This kernel reads its first weights while the kernel before it runs, so that must not write them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .chain import chained, chains, start_next, wait_for_last
from .pointwise import swiglu
from .tiles import dot
from .twin import Twin

# For each block of rows. Every program reads all rows, so with more weights cuBLAS is as fast.
_MOST_WEIGHTS = {8: 2**26, 16: 2**25, 32: 2**23}
_DEPTH = tl.constexpr(512)


def _linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False
) -> torch.Tensor:
    """`F.linear` of a matrix, and if `gated` its `swiglu`. Not differentiable."""
    output = F.linear(x, weight, bias)
    return swiglu(output) if gated else output


@triton.jit
def _places(LINES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The lines and columns of a tile, such that each thread loads just what it will multiply."""
    run = tl.arange(0, LINES * _DEPTH // 32)[:, None]
    return run // (_DEPTH // 4) * 8 + run % 8, run // 8 % (_DEPTH // 32) * 32 + tl.arange(0, 32)


@triton.jit
def _source(
    line: tl.tensor, OWN: tl.constexpr, OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's lines in the weight, and which exist. Past OWN, they are the gates' partners."""
    output = tl.program_id(0) * OWN + line % OWN
    return output + line // OWN * OUTPUTS, output < OUTPUTS


@triton.jit
def _by_warp(tile: tl.tensor, LINES: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """From `_places` to `[warps, lines, columns]`. Both factors get the same order of columns."""
    # A matrix instruction takes 8 lines, and from each of a line's 4 threads 2 columns at a time.
    tile = tile.reshape(LINES // 8, _DEPTH // 32 // WARPS, WARPS, 8, 4, 4, 2)
    return tile.permute(2, 0, 3, 1, 5, 4, 6).reshape(WARPS, LINES, _DEPTH // WARPS)


@triton.jit
def _sum_of_warps(terms: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Passes through shared memory once, where `tl.sum` would three times."""
    total = terms.permute(1, 2, 0).reshape(terms.numel)
    for halving in tl.static_range(WARPS):
        if WARPS >> halving > 1:
            even, odd = total.reshape(total.shape[0] // 2, 2).split()
            total = even + odd
    return total.reshape(terms.shape[1], terms.shape[2])


@triton.jit
def _load(
    start: tl.tensor,
    column: tl.tensor,
    real: tl.tensor,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tensor:
    column += STEP * _DEPTH
    return tl.load(start + column, real & (column < WIDTH), 0.0, eviction_policy=POLICY)


@triton.jit(do_not_specialize=["rows"])
def _kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    AHEAD: tl.constexpr,
    WARPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """LINES of the weight. Each warp takes a part of the width, so no chain of sums is long."""
    start_next(CHAINED)
    steps: tl.constexpr = (WIDTH + _DEPTH - 1) // _DEPTH
    own: tl.constexpr = LINES // (1 + GATED)
    line, column = _places(LINES)
    source, real = _source(line, own, OUTPUTS)
    of_weight = weight_ptr + source * WIDTH, column, real
    row, column = _places(ROWS)
    of_x = x_ptr + row * WIDTH, column, row < rows
    weights = ()  # type: tuple[tl.tensor, ...]
    inputs = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(AHEAD):
        weights += (_load(*of_weight, step, WIDTH, "evict_first"),)
    wait_for_last(CHAINED)
    for step in tl.static_range(AHEAD):
        inputs += (_load(*of_x, step, WIDTH, ""),)
    terms = tl.zeros([WARPS, LINES, ROWS], tl.float32)
    for step in tl.static_range(steps):
        x = _by_warp(inputs[step], ROWS, WARPS).permute(0, 2, 1)
        terms = dot(_by_warp(weights[step], LINES, WARPS), x, terms)
        if step + AHEAD < steps:
            weights += (_load(*of_weight, step + AHEAD, WIDTH, "evict_first"),)
            inputs += (_load(*of_x, step + AHEAD, WIDTH, ""),)
    total = _sum_of_warps(terms, WARPS)
    if bias_ptr is not None:
        source, real = _source(tl.arange(0, LINES)[:, None], own, OUTPUTS)
        total += tl.load(bias_ptr + source, real)
    if GATED:
        total = total.to(out_ptr.dtype.element_ty).to(tl.float32)
        gate, up = total.reshape(2, own, ROWS).permute(1, 2, 0).split()
        total = gate * tl.sigmoid(gate) * up
    output, real = _source(tl.arange(0, own)[:, None], own, OUTPUTS)
    row = tl.arange(0, ROWS)
    tl.store(out_ptr + row * OUTPUTS + output, total, real & (row < rows))


class _Tiles(NamedTuple):
    lines: int
    ahead: int
    warps: int
    registers: int | None = 200
    """Left to itself, the assembler saves registers by loading the rows piece by piece."""


def _tiles(lines: int) -> _Tiles:
    """The fewer programs there are, the more each must have on its way."""
    if lines >= 4096:
        return _Tiles(32, 2, 4, None)
    return _Tiles(32, 4, 8) if lines >= 2048 else _Tiles(16, 6, 8)


def _row_block(x: torch.Tensor) -> int:
    return max(8, triton.next_power_of_2(len(x)))


def launch(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False
) -> torch.Tensor:
    (lines, width), tiles = weight.shape, _tiles(len(weight))
    out = x.new_empty(len(x), lines // (1 + gated))
    _kernel[(triton.cdiv(lines, tiles.lines),)](
        *(x.contiguous(), weight, bias, out, *out.shape, width, gated, _row_block(x), tiles.lines),
        *(min(tiles.ahead, triton.cdiv(width, _DEPTH.value)), tiles.warps),
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
        **chained(x),
    )
    return out


def _linear_triton(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False
) -> torch.Tensor:
    suits = chains(x) and weight.is_contiguous() and weight.numel() <= _MOST_WEIGHTS[_row_block(x)]
    return (launch if suits else _linear)(x, weight, bias, gated)


linear = Twin(_linear, _linear_triton)
