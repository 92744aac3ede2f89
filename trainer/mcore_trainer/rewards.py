"""Calls the user's reward function the way verl does."""

from __future__ import annotations

import asyncio
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .config.schema import RewardFunction
from .data import Prompt
from .errors import InputError

_MODULE = "custom_reward_function"


def _load(config: RewardFunction) -> Callable[..., Any]:
    path = Path(config.path).expanduser()
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"reward.custom_reward_function.path: {path} is not a Python file.")
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, config.name, None)):
        raise InputError(f"{path} has no function {config.name}.")
    return function


def _numbers(result: Any, prompt: Prompt, response: str) -> dict[str, float]:
    fields = result if isinstance(result, dict) else {"score": result, "acc": result}
    numbers = {}
    for name, value in fields.items():
        with suppress(TypeError, ValueError, OverflowError):  # Other fields may hold anything.
            if not isinstance(value, str):
                numbers[name] = float(value)
    if not math.isfinite(numbers.get("score", math.nan)):
        raise InputError(
            f"The reward function gave {result!r} for {prompt.origin} (response: {response!r}). "
            "It must give a finite number, or a dict with one under 'score'."
        )
    return numbers


class Rewards:
    """A sync or async `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    def __init__(self, config: RewardFunction) -> None:
        self._function = _load(config)
        self._kwargs = config.reward_kwargs
        self._loop = asyncio.new_event_loop()  # One for the job: clients bind to their loop.

    def close(self) -> None:
        self._loop.close()

    def score(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[dict[str, float]]:
        """For each response, its `score` and the other numbers that the function gave."""
        pairs = list(zip(prompts, responses, strict=True))
        if inspect.iscoroutinefunction(self._function):
            results = self._loop.run_until_complete(self._gather(pairs))
        else:
            results = [self._call(*pair) for pair in pairs]
        return [_numbers(result, *pair) for result, pair in zip(results, pairs, strict=True)]

    def _call(self, prompt: Prompt, response: str) -> Any:
        try:
            return self._function(
                data_source=prompt.data_source,
                solution_str=response,
                ground_truth=prompt.ground_truth,
                extra_info={**prompt.extra_info, "num_turns": 2, "rollout_reward_scores": {}},
                **self._kwargs,
            )
        except Exception as error:
            raise _failure(prompt, response) from error

    async def _gather(self, pairs: list[tuple[Prompt, str]]) -> list[Any]:
        async def call(prompt: Prompt, response: str) -> Any:
            try:
                return await self._call(prompt, response)
            except Exception as error:
                raise _failure(prompt, response) from error

        return await asyncio.gather(*(call(*pair) for pair in pairs))


def _failure(prompt: Prompt, response: str) -> RuntimeError:
    return RuntimeError(f"The reward function raised on {prompt.origin} (response: {response!r}).")
