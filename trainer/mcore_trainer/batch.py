"""Samples as they travel between the driver and the workers: flat tensors, no padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from .rollout.interface import Completion
from .spans import balanced, repeated_starts, spans

Fields = dict[str, torch.Tensor]
_GROUPS_FOR_BALANCE = 4


class Place(NamedTuple):
    """Which share of the work a rank gets, and whether it is the one that reports the result."""

    share: int
    answers: bool


class StoredRoutes(NamedTuple):
    """One sample's routes are the rows `start:end` of an array in Ray's object store."""

    reference: Any
    start: int
    end: int


@dataclass(kw_only=True)
class StoredCompletion(Completion):
    """A completion as the driver gets it from a MoE model."""

    stored_routes: StoredRoutes = field(compare=False)


@dataclass
class Batch:
    """Each sample is a prompt and then its response. A field has one value per response token."""

    tokens: torch.Tensor
    lengths: torch.Tensor
    response_lengths: torch.Tensor
    fields: Fields = field(default_factory=dict)
    routes: torch.Tensor | None = None
    """The experts that the sampler chose for each of `tokens`."""
    stored_routes: list[StoredRoutes] = field(default_factory=list)
    """On the driver, each sample has one of these, and there are no `routes`."""

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], completions: Sequence[Completion]) -> Batch:
        """One sample for each pair, with the sampler's `rollout_log_probs`."""
        pairs = list(zip(prompts, (x.tokens for x in completions), strict=True))
        log_probs = np.concatenate([x.log_probs for x in completions], dtype=np.float32)
        routes = [x.routes for x in completions if x.routes is not None]
        return cls(
            torch.from_numpy(np.concatenate([*chain(*pairs)], dtype=np.int64)),
            torch.tensor([len(prompt) + len(new) for prompt, new in pairs]),
            torch.tensor([len(x.tokens) for x in completions]),
            {"rollout_log_probs": torch.from_numpy(log_probs)},
            torch.from_numpy(np.concatenate(routes)) if routes else None,
            [x.stored_routes for x in completions if isinstance(x, StoredCompletion)],
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def deal(self, count: int) -> list[torch.Tensor]:
        """Rows for `count` ranks, of about equal tokens. If it can, a prompt's go to one rank."""
        firsts = ~repeated_starts(self.lengths, self.lengths - self.response_lengths, self.tokens)
        if firsts.sum() < _GROUPS_FOR_BALANCE * count:
            firsts[:] = True
        groups = firsts.cumsum(0) - 1
        sizes = groups.bincount(self.lengths.double()).long().tolist()
        shares = (torch.tensor(x, dtype=torch.long) for x in balanced(sizes, count))
        return [torch.isin(groups, share).nonzero()[:, 0] for share in shares]

    def for_role(self, role: str) -> Batch:
        """The routes are the actor's; other models choose their own experts."""
        return self if role == "actor" else replace(self, routes=None, stored_routes=[])

    def blank(self) -> Batch:
        """One sample with these fields, and no response."""
        fields = {name: values[:0] for name, values in self.fields.items()}
        return Batch(torch.tensor([0]), torch.tensor([1]), torch.tensor([0]), fields)

    def select(self, rows: torch.Tensor | slice) -> Batch:
        """Some samples, with a dictionary of fields of their own."""
        if (chosen := torch.arange(len(self))[rows]).equal(torch.arange(len(self))):
            return replace(self, fields=dict(self.fields))
        in_samples = _positions(self.lengths, rows)
        in_responses = _positions(self.response_lengths, rows)
        return Batch(
            self.tokens[in_samples],
            self.lengths[rows].clone(),
            self.response_lengths[rows].clone(),
            {name: values[in_responses] for name, values in self.fields.items()},
            None if self.routes is None else self.routes[in_samples],
            [self.stored_routes[row] for row in chosen.tolist()] if self.stored_routes else [],
        )


def _positions(lengths: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
    return spans((lengths.cumsum(0) - lengths)[rows], lengths[rows])


def join(parts: Sequence[Fields]) -> Fields:
    """The fields of consecutive parts of a batch, as those of the whole."""
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def reunite(parts: Sequence[Fields], rows: Sequence[torch.Tensor], batch: Batch) -> Fields:
    """The fields of `batch.select(x)` for each x that `batch.deal` gave, as the whole's."""
    if len(parts) == 1:
        return parts[0]
    places = _positions(batch.response_lengths, torch.cat(list(rows)))
    columns = ((name, torch.cat([part[name] for part in parts])) for name in parts[0])
    return {name: x.index_copy(0, places, x) for name, x in columns}  # One spare copy at a time.
