"""Spreads a batch's responses over the reward processes, and names the sample that fails."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from time import monotonic
from typing import Any

from ..config.schema import Reward
from ..data import Prompt
from ..errors import InputError, RewardError
from . import builtin
from .handle import Handle
from .process import LOADING, Call, Result
from .redaction import Redactor

_TIME_TO_LOAD = 600
_LEAST_BUILT_IN_TIMEOUT = 120  # Their own limit, which scores a response wrong, must come first.
_TICK = 0.25


class Rewards:
    """A sync or async `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    def __init__(self, config: Reward) -> None:
        function = config.custom_reward_function
        self._count = config.num_workers or min(8, os.cpu_count() or 1)
        self._path, self._timeout = None, max(config.timeout, _LEAST_BUILT_IN_TIMEOUT)
        self._pipe_timeout = config.timeout
        if function.path:
            path = Path(function.path).expanduser().absolute()
            if not path.is_file():
                raise InputError(f"reward.custom_reward_function.path: {path} is not a file.")
            self._path, self._timeout = str(path), config.timeout
        self._function = self._path, function.name, function.reward_kwargs
        self._environment = dict(os.environ)
        self.redact = Redactor(function.reward_kwargs, self._environment)
        """Takes the function's secrets out of a text that it wrote."""
        self._processes: list[Handle] = []
        self._start()

    def close(self) -> None:
        """Stop the processes. A later `score` starts new ones."""
        while self._processes:
            self._processes.pop().stop()

    def score(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[Result]:
        """For each response, its `score` and the other numbers and texts that the function gave."""
        if not self._processes:
            self._start()
        calls = list(enumerate(_arguments(*x) for x in zip(prompts, responses, strict=True)))

        def subject(number: int) -> str:
            response = responses[number]
            shown = response if len(response) <= 200 else f"{response[:80]} … {response[-120:]}"
            return f"On {prompts[number].origin} (response: {shown!r}), the reward function"

        results = self._run(self._deal(calls), self._timeout, subject)
        return [results[number] for number in range(len(calls))]

    def _deal(self, calls: list[Call]) -> Iterator[tuple[Any, list[int]]]:
        """In turn, because neighbours share a prompt, and so tend to be slow together."""
        count = min(len(self._processes), len(calls))
        for share in (calls[first::count] for first in range(count)):
            yield share, [number for number, _ in share]

    def _start(self) -> None:
        self._processes = [Handle(self._environment, self.redact) for _ in range(self._count)]
        work = [(self._function, [LOADING])] * self._count
        self._run(work, _TIME_TO_LOAD, lambda _: self._path or "The built-in reward")

    def _run(
        self, work: Iterable[tuple[Any, list[int]]], timeout: float, subject: Callable[[int], str]
    ) -> dict[int, Result]:
        results = {}
        try:
            for number, outcome in self._outcomes(work, timeout):
                if isinstance(outcome, str):
                    raise RewardError(f"{subject(number)} {self.redact(outcome)}")
                results[number] = outcome
        except BaseException:
            self.close()  # Or else answers to this batch would be taken for the next one's.
            raise
        return results

    def _outcomes(
        self, work: Iterable[tuple[Any, list[int]]], timeout: float
    ) -> Iterator[tuple[int, Result | str]]:
        """The clock restarts with each answer, so calls may queue behind a rate limit."""
        try:
            for child, (message, numbers) in zip(self._processes, work, strict=False):
                child.send(message, numbers, self._pipe_timeout)
            while busy := [x for x in self._processes if x.owed]:
                began = monotonic()
                ready = wait([x.pipe for x in busy], _TICK)
                waited = min(monotonic() - began, _TICK)  # Any more, and the job was suspended.
                for child in busy:
                    child.silence += waited
                    if child.pipe in ready:
                        yield child.receive()
                    elif child.silence >= timeout:
                        raise TimeoutError
        except (TimeoutError, BlockingIOError) as error:
            limit = timeout if isinstance(error, TimeoutError) else self._pipe_timeout
            yield min(child.owed), f"gave no answer in {limit:g} s (see reward.timeout)."


def _arguments(prompt: Prompt, response: str) -> dict[str, Any]:
    return {
        "data_source": prompt.data_source,
        "solution_str": response,
        "ground_truth": prompt.ground_truth,
        "extra_info": {**prompt.extra_info, "num_turns": 2, "rollout_reward_scores": {}},
    }


def check_sources(config: Reward, prompts: Iterable[Prompt]) -> None:
    """Without a function of the user's, every row needs a built-in reward."""
    if config.custom_reward_function.path:
        return
    for prompt in prompts:
        if not builtin.rule_for(prompt.data_source):
            raise InputError(
                f"{prompt.origin}: there is no built-in reward for the data source "
                f"{prompt.data_source!r}. Set reward.custom_reward_function.path, or use one of "
                f"{', '.join(builtin.SOURCES)}."
            )
