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
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..signals import STOP_SIGNALS

LOADING = -1
_LARGEST_SCORE = 1e15  # Variances, the value loss and gradient norms sum squares in float32.
Call = tuple[int, dict[str, Any]]
Result = dict[str, Any]
"""A finite `score`, and the other numbers and texts that the function gave."""


def _raised() -> str:
    return f"raised:\n{traceback.format_exc().rstrip()}"


def _load(path: str | None, name: str) -> Callable[..., Any] | str:
    if path is None:
        from .builtin import compute_score

        return compute_score
    # These come last, so that a file such as math_verify.py hides no installed module.
    sys.path[:] = [*filter(None, sys.path), str(Path(path).resolve().parent), str(Path.cwd())]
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
    if not (isinstance(score := result.get("score"), float) and math.isfinite(score)):
        return f"gave {value!r:.300}, not a finite number or a dict with one under 'score'."
    if abs(score) > _LARGEST_SCORE:
        return (
            f"gave the score {score:g}, which would overflow in training. Keep scores within "
            f"±{_LARGEST_SCORE:g}."
        )
    return result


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


def _outlast_stop_signals() -> None:
    """A scheduler signals every process of a job, and the driver needs this one to end its step.

    The function's own children must still end on `terminate()`. They would inherit SIG_IGN,
    whereas a handler ends with `exec`, and can be taken back after `fork`.
    """

    def carry_on(*_: Any) -> None:
        pass

    def hold() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def restore() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is carry_on:
                signal.signal(number, handler)
        release()

    usual = {number: signal.signal(number, carry_on) for number in STOP_SIGNALS}
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)


def main() -> None:
    descriptor, driver = map(int, sys.argv[1:])
    _outlast_stop_signals()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # The driver learns of this process's end by the pipe's, so no child may hold it open.
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    os.register_at_fork(after_in_child=pipe.close)
    threading.Thread(target=_end_with, args=[driver], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(pipe)
