"""Spreads a batch's responses over the reward processes, and names the sample that fails."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from ..config.schema import Reward
from ..data import Prompt
from ..errors import InputError, RewardError
from . import builtin, process
from .process import LOADING, Call, Result

_TIME_TO_LOAD = 600


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


class _Process:
    """It leads a process group: Ctrl-C is left to the driver, and its children end with it."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-um", process.__name__, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _kill, self._child)
        self.owed: set[int] = set()
        self.heard = time.monotonic()

    def send(self, message: Any, numbers: Iterable[int]) -> None:
        self.owed, self.heard = set(numbers), time.monotonic()
        with suppress(ConnectionError):  # `receive` reports a process that has ended.
            self.pipe.send(message)

    def receive(self) -> tuple[int, Result | str]:
        try:
            number, outcome = self.pipe.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(5)
            return min(self.owed), f"ended its process, with exit code {self._child.returncode}."
        self.owed.remove(number)
        self.heard = time.monotonic()
        return number, outcome


class Rewards:
    """A sync or async `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    def __init__(self, config: Reward) -> None:
        function = config.custom_reward_function
        self._config = config
        self._path = Path(function.path or builtin.__file__).expanduser().absolute()
        if not self._path.is_file():
            raise InputError(f"reward.custom_reward_function.path: {self._path} is not a file.")
        name = function.name if function.path else builtin.compute_score.__name__
        self._function = str(self._path), name, function.reward_kwargs
        self._environment = dict(os.environ)
        self._processes: list[_Process] = []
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

        results = self._run(self._deal(calls), self._config.timeout, subject)
        return [results[number] for number in range(len(calls))]

    def _deal(self, calls: list[Call]) -> Iterator[tuple[Any, list[int]]]:
        """In turn, because neighbours share a prompt, and so tend to be slow together."""
        count = min(len(self._processes), len(calls))
        for share in (calls[first::count] for first in range(count)):
            yield share, [number for number, _ in share]

    def _start(self) -> None:
        count = self._config.num_workers or min(8, os.cpu_count() or 1)
        self._processes = [_Process(self._environment) for _ in range(count)]
        self._run([(self._function, [LOADING])] * count, _TIME_TO_LOAD, lambda _: str(self._path))

    def _run(
        self, work: Iterable[tuple[Any, list[int]]], timeout: float, subject: Callable[[int], str]
    ) -> dict[int, Result]:
        results = {}
        try:
            for child, (message, numbers) in zip(self._processes, work, strict=False):
                child.send(message, numbers)
            for number, outcome in self._outcomes(timeout):
                if isinstance(outcome, str):
                    raise RewardError(f"{subject(number)} {outcome}")
                results[number] = outcome
        except BaseException:
            self.close()  # Or else answers to this batch would be taken for the next one's.
            raise
        return results

    def _outcomes(self, timeout: float) -> Iterator[tuple[int, Result | str]]:
        """The clock restarts with each answer, so calls may queue behind a rate limit."""
        while busy := [x for x in self._processes if x.owed]:
            quietest = min(busy, key=lambda x: x.heard)
            deadline = quietest.heard + timeout
            signalled = wait([x.pipe for x in busy], deadline - time.monotonic())
            ready = [x for x in busy if x.pipe in signalled]
            if quietest not in ready and time.monotonic() >= deadline:
                yield min(quietest.owed), f"gave no answer in {timeout:g} s (see reward.timeout)."
            yield from (child.receive() for child in ready)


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
