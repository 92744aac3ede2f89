"""A process that runs the reward function, on its main thread. It imports little, to start fast.

It receives lists of numbered calls, and answers each call with its number and either the fields
of the result or a text that says what went wrong. Loading the function is answered as `LOADING`.
"""

from __future__ import annotations

import asyncio
import importlib.util
import inspect
import math
import os
import reprlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

LOADING = -1
Call = tuple[int, dict[str, Any]]
Result = dict[str, Any]
"""A finite `score`, and the other numbers and texts that the function gave."""


def _raised() -> str:
    return f"raised:\n{traceback.format_exc().rstrip()}"


def _load(path: str, name: str) -> Callable[..., Any] | str:
    spec = importlib.util.spec_from_file_location("custom_reward_function", path)
    if spec is None or spec.loader is None:
        return "is not a Python file."
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception:
        return _raised()
    function = getattr(module, name, None)
    return function if callable(function) else f"has no function {name}."


def _checked(value: Any) -> Result | str:
    given = value if isinstance(value, dict) else {"score": value, "acc": value}
    result: Result = {}
    for name, field in given.items():
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # Neither kind.
            result[str(name)] = str(field) if isinstance(field, str) else float(field)
    if isinstance(score := result.get("score"), float) and math.isfinite(score):
        return result
    return f"gave {reprlib.repr(value)}, not a finite number or a dict with one under 'score'."


def _serve(pipe: Connection) -> None:
    path, name, kwargs = pipe.recv()
    function = _load(path, name)
    pipe.send((LOADING, function if isinstance(function, str) else {}))
    if isinstance(function, str):
        return

    async def finish(number: int, pending: Any) -> None:
        try:
            outcome = _checked(await pending)
        except Exception:
            outcome = _raised()
        pipe.send((number, outcome))

    loop = asyncio.new_event_loop()  # One for the job: clients bind to their loop.
    asyncio.set_event_loop(loop)
    while True:
        tasks = []
        for number, arguments in pipe.recv():
            try:
                value = function(**arguments | kwargs)
            except Exception:
                pipe.send((number, _raised()))
                continue
            if inspect.isawaitable(value):
                tasks.append(finish(number, value))
            else:
                pipe.send((number, _checked(value)))
        if tasks:
            loop.run_until_complete(asyncio.gather(*tasks))


def _end_with(driver: int) -> None:
    """A driver that was killed cannot stop a function that hangs."""
    while os.getppid() == driver:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    descriptor, driver = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with, args=[driver], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))
