"""How a pack is dealt to context-parallel ranks, and attention over such shares."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all

from .parallel import process_groups


def token_owners(boundaries: torch.Tensor, tokens: int, ranks: int) -> torch.Tensor:
    """Each sequence is cut in `2 * ranks`, and rank r holds the r-th piece from either end."""
    rows = torch.arange(tokens, device=boundaries.device, dtype=boundaries.dtype)
    sequences = torch.searchsorted(boundaries, rows, right=True) - 1
    pieces = (rows - boundaries[sequences]) // (boundaries.diff() // (2 * ranks))[sequences]
    return pieces.minimum(2 * ranks - 1 - pieces)


def own_positions(boundaries: torch.Tensor, tokens: int) -> torch.Tensor:
    """For each of this rank's `tokens`, its position in its sequence."""
    group = process_groups().cp
    owners = token_owners(boundaries, tokens * group.size(), group.size())
    (rows,) = (owners == group.rank()).nonzero(as_tuple=True)
    return rows - boundaries[torch.searchsorted(boundaries, rows, right=True) - 1]


def attend_by_heads(
    attend: Callable[..., torch.Tensor],
    inputs: tuple[torch.Tensor, ...],
    boundaries: torch.Tensor,
    group: dist.ProcessGroup,
) -> torch.Tensor:
    """Trade some tokens of all heads for all tokens of some heads, attend, and trade back.

    The inputs are `[tokens, heads, width]`, and both results `[tokens, heads * width]`.
    """
    ranks, tokens = group.size(), len(inputs[0])
    dealt = token_owners(boundaries, ranks * tokens, ranks).argsort(stable=True)
    in_order = dealt.argsort()

    def whole_sequences(x: torch.Tensor) -> torch.Tensor:
        if x.shape[1] % ranks:  # Too few key heads: several ranks need the same one.
            x = x.repeat_interleave(ranks // math.gcd(ranks, x.shape[1]), dim=1)
        by_rank = x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1)
        return all_to_all(group, by_rank)[in_order]

    output = attend(*map(whole_sequences, inputs))
    return all_to_all(group, output[dealt]).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)
