"""Matrix tiles whose width need not be a power of two."""

from __future__ import annotations

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


def block(size: int) -> int:
    """The side of the smallest tile that holds `size` and that the matrix units take."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def load_tile(
    rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """`WIDTH` elements from each of the `real` pointers in `rows`, and zeros around them."""
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + column, mask=real[:, None] & (column < WIDTH), other=0.0)


@triton.jit
def store_tile(rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    column = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + column, tile, mask=real[:, None] & (column < WIDTH))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, add_to: tl.tensor = None) -> tl.tensor:
    """In `b`'s dtype, and never TF32."""
    return tl.dot(a.to(b.dtype), b, add_to, input_precision="ieee")
