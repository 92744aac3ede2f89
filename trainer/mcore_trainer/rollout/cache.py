"""The memory of a rollout, which the update may use in between."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate

import torch

Row = tuple[tuple[int, ...], torch.dtype]
_ALIGNMENT = 512
_HEADROOM = 2**32  # For the pool of the CUDA graphs.


def row_bytes(rows: Sequence[Row]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in rows)


def make_room(size: int = 0) -> None:
    """For a pool of its own, torch would not think of giving up what it has cached."""
    if torch.cuda.mem_get_info()[0] < size + _HEADROOM:
        torch.cuda.empty_cache()


class Cache:
    """Tensors of the given shapes, for `tokens` and for `sequences`, in one block of memory.

    On a GPU the block has a pool of its own. So it goes back to the driver alone, and is likely to
    return at the address that the CUDA graphs know.
    """

    def __init__(
        self, tokens: Sequence[Row], sequences: Sequence[Row], device: torch.device
    ) -> None:
        rows = [*tokens, *sequences]
        sizes = [row_bytes([row]) for row in rows]
        ends = list(accumulate(size + -size % _ALIGNMENT for size in sizes))
        self._size = ends[-1]
        self._pool: torch.cuda.MemPool | None = None
        self._block = torch.empty(0, dtype=torch.uint8, device=device)
        self._address = 0
        self._allocate()
        self._block.set_(self._block.untyped_storage())
        pieces = zip(self._block.tensor_split(ends[:-1]), sizes, rows, strict=True)
        tensors = [x[:size].view(dtype).view(shape) for x, size, (shape, dtype) in pieces]
        self.tokens, self.sequences = tensors[: len(tokens)], tensors[len(tokens) :]
        self.release()

    def acquire(self) -> bool:
        """Make the tensors usable, and zero. Returns whether they have moved since last time."""
        self._allocate()
        self._block.zero_()
        before, self._address = self._address, self._block.data_ptr()
        return before != self._address

    def release(self) -> None:
        self._block.untyped_storage().resize_(0)
        self._pool = None

    def _allocate(self) -> None:
        if (storage := self._block.untyped_storage()).nbytes():
            return
        if self._block.is_cuda:
            make_room(self._size)
            self._pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(self._pool) if self._pool else nullcontext():
            storage.resize_(self._size)
