"""The top-k of rows that fit in a program's registers."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

MAX_WIDTH = 16384


@triton.jit(do_not_specialize=["width", "k"])
def _top_kernel(
    scores_ptr: tl.tensor, out_ptr: tl.tensor, width: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Finds the k-th score bit by bit, and stops once a bound has exactly k at or above it."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores = tl.load(scores_ptr + row * width + column, column < width, float("-inf"))
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    ranks = (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)  # In the scores' order.
    ranks = tl.where(column < width, ranks, 0)
    bound, bit, count = tl.full([], 0, tl.uint32), tl.full([], 2**31, tl.uint32), BLOCK + 0 * k
    while (bit > 0) & (count > k):
        reached = tl.sum((ranks >= (bound | bit)).to(tl.int32))
        bound, count = (
            tl.where(reached >= k, bound | bit, bound),
            tl.where(reached >= k, reached, count),
        )
        bit >>= 1
    above, tied = (ranks > bound).to(tl.int32), (ranks == bound).to(tl.int32)
    both, room = tl.cumsum(above + (tied << 16)), k - tl.sum(above)
    place = (both & 0xFFFF) + tl.minimum(both >> 16, room) - 1
    tl.store(
        out_ptr + row * k + place, column, (ranks > bound) | (ranks == bound) & (both >> 16 <= room)
    )


def launch(scores: torch.Tensor, k: int) -> torch.Tensor:
    """The columns rise, so neighbouring queries read their common keys at about the same time."""
    rows, width = scores.shape
    out, block = scores.new_empty(rows, k, dtype=torch.int32), triton.next_power_of_2(width)
    _top_kernel[(rows,)](scores, out, width, k, block, num_warps=max(1, block // 1024))
    return out
