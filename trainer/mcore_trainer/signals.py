"""Lets a job finish its step, and save it, when it is asked to stop."""

from __future__ import annotations

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

logger = logging.getLogger(__name__)

_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGXCPU SIGALRM SIGVTALRM SIGPWR"
STOP_SIGNALS = tuple(signal.Signals[name] for name in _NAMES.split())
"""The signals by which a person, a terminal or a scheduler ends a process."""

_INSISTENT = (signal.SIGINT, signal.SIGTERM)
_ECHO_S = 0.25  # `timeout`, `uv run` and their like pass on a signal that the job also got itself.


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """A hang-up that is ignored, as under nohup, stays ignored."""
    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def interruptible() -> AbstractContextManager[None]:
    """Inside the block a signal raises `Interrupted`, so that the command cleans up after it."""

    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    return _handling(interrupt)


class StopRequest:
    number = 0
    _insisted_at = math.inf

    def deferred(self) -> AbstractContextManager[None]:
        """Inside the block a signal is only noted. A second SIGINT or SIGTERM raises."""
        return _handling(self._note)

    def raise_if_made(self) -> None:
        if self.number:
            raise Interrupted(self.number)

    def _note(self, number: int, _: object) -> None:
        if number in _INSISTENT:
            self._insisted_at = min(self._insisted_at, now := time.monotonic())
            if now - self._insisted_at > _ECHO_S:
                raise Interrupted(number)
        if not self.number:
            self.number = number
            logger.warning("Stopping once this step is saved. A second Ctrl-C stops at once.")
