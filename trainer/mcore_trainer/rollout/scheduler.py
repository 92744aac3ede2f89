"""Which sequences decode next, and which cache pages they hold. No tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .interface import Completion

STRETCH = 16
"""A round may have up to this many times the usual steps. A power of two."""


@dataclass(eq=False)
class Sample:
    """One completion in the making. The cache holds all of its tokens but the last."""

    prompt: Sequence[int]
    max_new_tokens: int
    completion: Completion = field(default_factory=Completion)
    pages: list[int] = field(default_factory=list)
    state: int = 0
    """Its slot for recurrent states."""

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt, *self.completion.tokens]

    @property
    def last_token(self) -> int:
        return (self.completion.tokens or self.prompt)[-1]

    @property
    def cached(self) -> int:
        return len(self.prompt) + len(self.completion.tokens) - 1

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.completion.tokens)


class Prefill(NamedTuple):
    tokens: list[int]
    pages: list[int]
    state: int


@dataclass
class Round:
    """In this order: prefill, copy pages and states, then decode `rows` for up to `steps`."""

    prefills: list[Prefill] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    rows: list[Sample] = field(default_factory=list)
    steps: int = 0


class _Pool:
    """Numbers that several samples may hold. 0 is never handed out: idle rows write there."""

    def __init__(self, size: int) -> None:
        self.free = list(range(size - 1, 0, -1))
        self.holders = [0] * size

    def take(self, holders: int = 1) -> int:
        number = self.free.pop()
        self.holders[number] = holders
        return number

    def release(self, number: int) -> None:
        self.holders[number] -= 1
        if not self.holders[number]:
            self.free.append(number)

    def unshare(self, number: int, copies: list[tuple[int, int]]) -> int:
        self.release(number)
        copies.append((number, own := self.take()))
        return own


def state_slots(rows: int) -> int:
    """One for each row, one for the rest of a group that only partly fits, and slot 0."""
    return rows + 2


class Scheduler:
    """Continuous batching. A group's samples share their prompt's pages and state, copy on write.

    Pages are handed out as sequences grow. When they run out, the newest sequences give theirs
    back and are prefilled again later.
    """

    def __init__(
        self, groups: Iterable[list[Sample]], pages: int, page_size: int, rows: int, steps: int
    ) -> None:
        self._waiting = deque(groups)
        self._running: list[Sample] = []
        self._pages = _Pool(pages)
        self._states = _Pool(state_slots(rows))
        self._page_size = page_size
        self._rows = rows
        self._steps = steps

    @property
    def done(self) -> bool:
        return not self._waiting and not self._running

    def plan(self) -> Round:
        """Admit the groups that fit, and give each row the pages for this round's tokens."""
        round_ = Round()
        self._admit(round_)
        round_.steps = self._round_steps()
        while len(round_.rows) < min(self._rows, len(self._running)):
            sample = self._running[len(round_.rows)]
            if self._shortfall(sample, round_.steps) <= len(self._pages.free):
                self._reserve(sample, round_)
                round_.rows.append(sample)
            elif len(self._running) == 1:
                raise MemoryError("The KV cache is too small for a single sequence.")
            else:
                evicted = self._running[-1]
                self.finish(evicted)
                self._waiting.appendleft([evicted])
        round_.steps = min(round_.steps, max(sample.remaining for sample in round_.rows))
        return round_

    def finish(self, sample: Sample) -> None:
        """Free a sample's row, pages and state."""
        self._running.remove(sample)
        for page in sample.pages:
            self._pages.release(page)
        self._states.release(sample.state)
        sample.pages = []

    def _admit(self, round_: Round) -> None:
        promised = self._needed(self._steps) if self._waiting else 0
        while self._waiting and len(self._running) < self._rows:
            group = self._waiting[0]
            count = self._pages_for(group[0].cached)
            growth = self._pages_for(group[0].cached + self._steps) - count + 1
            promised += len(group) * growth
            if self._running and promised + count > len(self._pages.free):
                return
            pages = [self._pages.take(holders=len(group)) for _ in range(count)]
            state = self._states.take(holders=len(group))
            for sample in self._waiting.popleft():
                sample.pages, sample.state = pages.copy(), state
                self._running.append(sample)
            if pages:
                round_.prefills.append(Prefill(group[0].tokens[:-1], pages, state))

    def _round_steps(self) -> int:
        """While nothing waits, a round is as long as the free pages allow."""
        steps = self._steps
        if not self._waiting and len(self._running) <= self._rows:
            steps *= STRETCH
        while steps > self._steps and self._needed(steps) > len(self._pages.free):
            steps //= 2
        return steps

    def _needed(self, steps: int) -> int:
        return sum(self._shortfall(x, steps) for x in self._running)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _must_copy(self, sample: Sample) -> bool:
        return sample.cached % self._page_size > 0 and self._pages.holders[sample.pages[-1]] > 1

    def _growth(self, sample: Sample, steps: int) -> int:
        end = sample.cached + min(steps, sample.remaining)
        return max(0, self._pages_for(end) - len(sample.pages))  # A round may have ended early.

    def _shortfall(self, sample: Sample, steps: int) -> int:
        return self._growth(sample, steps) + self._must_copy(sample)

    def _reserve(self, sample: Sample, round_: Round) -> None:
        if self._must_copy(sample):
            sample.pages[-1] = self._pages.unshare(sample.pages[-1], round_.copies)
        if self._states.holders[sample.state] > 1:
            sample.state = self._states.unshare(sample.state, round_.state_copies)
        sample.pages += [self._pages.take() for _ in range(self._growth(sample, round_.steps))]
