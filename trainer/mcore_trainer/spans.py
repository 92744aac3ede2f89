"""Index arithmetic for sequences that lie end to end in one flat tensor."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch


def last_of_each(lengths: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The flat positions of the last `counts[i]` items of each sequence `i`."""
    return spans(lengths.cumsum(0) - counts, counts)


def spans(starts: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """`range(start, start + count)` for each pair, joined."""
    shifts = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    return shifts + torch.arange(len(shifts))


def runs_within(sizes: Sequence[int], budget: float, max_count: int | None = None) -> list[slice]:
    """Cut items into consecutive runs that fit a budget. An item over the budget runs alone."""
    runs, start, used = [], 0, 0
    for index, size in enumerate(sizes):
        if index > start and (used + size > budget or index - start == max_count):
            runs.append(slice(start, index))
            start, used = index, 0
        used += size
    return [*runs, slice(start, len(sizes))] if sizes else []


def even_runs(sizes: Sequence[int], count: int) -> list[slice]:
    """Cut items into `count` consecutive runs of about equal size, none empty unless it must be."""
    ends, cuts = list(accumulate(sizes)), [0]
    for part in range(1, count):
        ideal = bisect_right(ends, sum(sizes) * part / count)
        cuts.append(min(max(min(ideal, len(sizes) - count + part), cuts[-1] + 1), len(sizes)))
    return [slice(*pair) for pair in pairwise([*cuts, len(sizes)])]
