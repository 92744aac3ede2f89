"""Index arithmetic for sequences that lie end to end in one flat tensor."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import torch


def last_of_each(lengths: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The flat positions of the last `counts[i]` items of each sequence `i`."""
    return spans(lengths.cumsum(0) - counts, counts)


def spans(starts: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """`range(start, start + count)` for each pair, joined."""
    shifts = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    return shifts + torch.arange(len(shifts))


def repeated_starts(
    lengths: torch.Tensor, counts: torch.Tensor, *columns: torch.Tensor | None
) -> torch.Tensor:
    """Whether each sequence's first `counts[i]` items are the previous one's, in every column."""
    starts = lengths.cumsum(0) - lengths
    repeats = counts == counts.roll(1)
    repeats[:1] = False
    sizes = counts * repeats
    own, previous = spans(starts, sizes), spans(starts.roll(1), sizes)
    owners = torch.repeat_interleave(sizes)
    for column in (x for x in columns if x is not None):
        repeats[owners[(column[own] != column[previous]).nonzero()[:, 0]]] = False
    return repeats


def runs_within(
    sizes: Sequence[int],
    budget: float,
    max_count: int | None = None,
    shared: Sequence[int] | None = None,
) -> list[slice]:
    """Cut items into consecutive runs that fit a budget. An item over the budget runs alone.

    What an item has `shared` with the one before counts only at the start of a run.
    """
    runs, start, used = [], 0, 0
    for index, size in enumerate(sizes):
        used += size - (shared[index] if shared and index else 0)
        if index > start and (used > budget or index - start == max_count):
            runs.append(slice(start, index))
            start, used = index, size
    return [*runs, slice(start, len(sizes))] if sizes else []


def balanced(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Deal the items' numbers into `count` sorted shares, whose sums differ by one item at most."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for item in sorted(range(len(sizes)), key=lambda x: -sizes[x]):
        load, share = loads[0]
        shares[share].append(item)
        heapq.heapreplace(loads, (load + sizes[item], share))
    return [sorted(share) for share in shares]
