"""Which sequences decode next, and which cache pages they hold. No tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .interface import Completion


@dataclass(eq=False)
class Sample:
    """One completion in the making. The cache holds all of its tokens but the last."""

    prompt: Sequence[int]
    max_new_tokens: int
    completion: Completion = field(default_factory=Completion)
    pages: list[int] = field(default_factory=list)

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


@dataclass
class Round:
    """In this order: prefill tokens into pages, copy pages, then decode `rows` for `steps`."""

    prefills: list[tuple[list[int], list[int]]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    rows: list[Sample] = field(default_factory=list)
    steps: int = 0


class Scheduler:
    """Continuous batching. The samples of a group share their prompt's pages, copy on write.

    Pages are handed out as sequences grow. When they run out, the newest sequences give theirs
    back and are prefilled again later. Page 0 is never handed out: idle rows write there.
    """

    def __init__(
        self, groups: Iterable[list[Sample]], pages: int, page_size: int, rows: int, steps: int
    ) -> None:
        self._waiting = deque(groups)
        self._running: list[Sample] = []
        self._free = list(range(pages - 1, 0, -1))
        self._holders = [0] * pages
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
        while len(round_.rows) < min(self._rows, len(self._running)):
            sample = self._running[len(round_.rows)]
            if self._shortfall(sample) <= len(self._free):
                self._reserve(sample, round_)
                round_.rows.append(sample)
            elif len(self._running) == 1:
                raise MemoryError("The KV cache is too small for a single sequence.")
            else:
                evicted = self._running[-1]
                self.finish(evicted)
                self._waiting.appendleft([evicted])
        round_.steps = min(self._steps, max(sample.remaining for sample in round_.rows))
        return round_

    def finish(self, sample: Sample) -> None:
        """Free a sample's row and pages."""
        self._running.remove(sample)
        for page in sample.pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
        sample.pages = []

    def _admit(self, round_: Round) -> None:
        promised = sum(map(self._shortfall, self._running))
        while self._waiting and len(self._running) < self._rows:
            group = self._waiting[0]
            count = self._pages_for(group[0].cached)
            growth = self._pages_for(group[0].cached + self._steps) - count + 1
            promised += len(group) * growth
            if self._running and promised + count > len(self._free):
                return
            pages = [self._take(holders=len(group)) for _ in range(count)]
            for sample in self._waiting.popleft():
                sample.pages = pages.copy()
                self._running.append(sample)
            if pages:
                round_.prefills.append((group[0].tokens[:-1], pages))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _take(self, holders: int = 1) -> int:
        page = self._free.pop()
        self._holders[page] = holders
        return page

    def _must_copy(self, sample: Sample) -> bool:
        return sample.cached % self._page_size > 0 and self._holders[sample.pages[-1]] > 1

    def _growth(self, sample: Sample) -> int:
        end = sample.cached + min(self._steps, sample.remaining)
        return self._pages_for(end) - len(sample.pages)

    def _shortfall(self, sample: Sample) -> int:
        return self._growth(sample) + self._must_copy(sample)

    def _reserve(self, sample: Sample, round_: Round) -> None:
        if self._must_copy(sample):
            shared, sample.pages[-1] = sample.pages[-1], self._take()
            self._holders[shared] -= 1
            round_.copies.append((shared, sample.pages[-1]))
        sample.pages += [self._take() for _ in range(self._growth(sample))]
