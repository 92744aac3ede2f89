"""Lets a job finish its step, and save it, when it is asked to stop."""

from __future__ import annotations

import logging
import signal
from contextlib import ExitStack

logger = logging.getLogger(__name__)

_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGXCPU SIGALRM SIGVTALRM SIGPWR"
STOP_SIGNALS = tuple(signal.Signals[name] for name in _NAMES.split())
"""The signals by which a person, a terminal or a scheduler ends a process."""


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


class StopRequest(ExitStack):
    """Inside the block, the first SIGINT or SIGTERM is only noted, and the second raises."""

    number = 0

    def __enter__(self) -> StopRequest:
        for number in (signal.SIGINT, signal.SIGTERM):
            self.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def raise_if_made(self) -> None:
        if self.number:
            raise Interrupted(self.number)

    def _note(self, number: int, _: object) -> None:
        self.raise_if_made()
        self.number = number
        logger.warning("Stopping once this step is saved. A second signal stops at once.")
