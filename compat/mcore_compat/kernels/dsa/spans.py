"""Which keys each query may see, and how work on them is cut into chunks of bounded size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...transfers import sent

CHUNK_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
"""The size that a chunk's largest tensor aims for."""

_MAX_ROWS = 2048  # More rows would mostly add keys of other sequences.
_ALIGNMENT = 64


def chunk_rows(elements_per_row: int, device: torch.device) -> int:
    return max(1, min(_MAX_ROWS, CHUNK_ELEMENTS[device.type] // elements_per_row))


class Spans(NamedTuple):
    """Query `i` may see the keys from `starts[i]` up to, but not including, `ends[i]`."""

    starts: torch.Tensor
    ends: torch.Tensor

    @classmethod
    def causal(cls, boundaries: torch.Tensor, tokens: int) -> Spans:
        """For a pack whose sequences lie between `boundaries`."""
        rows = torch.arange(tokens, device=boundaries.device)
        boundaries = boundaries.long()
        return cls(boundaries[torch.searchsorted(boundaries, rows, right=True) - 1], rows + 1)

    def of(self, rows: slice) -> Spans:
        return Spans(self.starts[rows], self.ends[rows])

    def to(self, device: torch.device | str) -> Spans:
        return Spans(*sent(torch.stack(self), device))

    def cover(self, keys: torch.Tensor) -> torch.Tensor:
        """Which of `[queries or 1, n]` key rows each query may see."""
        return (keys >= self.starts[:, None]) & (keys < self.ends[:, None])

    def first(self, k: int) -> torch.Tensor:
        """The selection of each query's first `k` keys."""
        keys = self.starts.int()[:, None] + torch.arange(k, device=self.starts.device).int()
        return keys.masked_fill_(keys >= self.ends[:, None], -1)

    def chunks(self, rows: int, keys: int) -> Iterator[tuple[slice, slice]]:
        """Runs of `rows` queries, each with a window that has their keys. Waits for the device."""
        starts, ends = self.to("cpu")
        for row in range(0, len(starts), rows):
            run = slice(row, row + rows)
            low, high = int(starts[run].min()), int(ends[run].max())
            yield run, slice(low - low % _ALIGNMENT, min(keys, high + -high % _ALIGNMENT))
