"""Runs a function in a forked process, which the kernel ends if it takes too much."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import psutil

from ..signals import STOP_SIGNALS

CPU_SECONDS = 5.0
_MEMORY = 2**30


class OverLimit(Exception):
    """The call took too much CPU time, or crashed its process."""


class Limited:
    """One process serves call after call, so that the function's caches stay warm.

    No signal handler can interrupt arithmetic on huge integers, so the process has to die. The
    limit is on CPU time, which a busy machine or a suspended job does not use up.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._child: tuple[int, Connection] | None = None

    def __call__(self, *arguments: Any) -> Any:
        for _ in range(2):  # A process that something else has killed says nothing of this call.
            pid, pipe = self._child = self._child or self._fork()
            with suppress(EOFError, ConnectionError):
                pipe.send(arguments)
                return pipe.recv()
            self._child = None
            pipe.close()
            if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGPROF:
                break
        raise OverLimit

    def _fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        if not (pid := os.fork()):
            ours.close()
            self._serve(theirs)
        theirs.close()
        return pid, ours

    def _serve(self, pipe: Connection) -> NoReturn:
        try:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            most = psutil.Process().memory_info().vms + _MEMORY
            with suppress(ValueError):  # The user's own limit is lower.
                resource.setrlimit(resource.RLIMIT_AS, (most, most))
            while True:
                arguments = pipe.recv()
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                pipe.send(self._function(*arguments))
        finally:
            os._exit(0)
