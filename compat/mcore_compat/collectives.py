"""Collectives that cost nothing in a group of one. None is differentiable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

Item = TypeVar("Item")


def summed(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """In place."""
    if group.size() > 1:
        dist.all_reduce(x, group=group)
    return x


def joined(x: torch.Tensor, group: dist.ProcessGroup, dim: int = 0) -> torch.Tensor:
    """Every rank's tensor, side by side along `dim`."""
    if group.size() == 1:
        return x
    whole = x.new_empty(group.size() * len(x), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group=group)
    return torch.cat(whole.chunk(group.size()), dim) if dim else whole


def share_of_sum(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """This rank's rows of the sum over all ranks."""
    if group.size() == 1:
        return x
    share = x.new_empty(len(x) // group.size(), *x.shape[1:])
    dist.reduce_scatter_tensor(share, x.contiguous(), group=group)
    return share


def largest(numbers: Sequence[int], group: dist.ProcessGroup) -> list[int]:
    """For each place in the list, the largest number that any rank has there."""
    if group.size() == 1:
        return list(numbers)
    values = torch.tensor(numbers, device="cuda" if dist.get_backend(group) == "nccl" else "cpu")
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values.tolist()


def from_each(item: Item, group: dist.ProcessGroup) -> list[Item]:
    """Every rank's small Python object."""
    items = [item] * group.size()
    if group.size() > 1:
        dist.all_gather_object(items, item, group)
    return items
