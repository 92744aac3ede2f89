"""The driver's end of one reward process: its pipe, its output and its life."""

from __future__ import annotations

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import IO, Any

from . import process
from .process import Result

# Python searches the working folder first, where a math.py would replace the standard module.
_START = f"""import sys
sys.path.sort(key=lambda folder: not folder)
from {process.__name__} import main
main()"""
_LONGEST_LINE = 2**20


def _relay(source: IO[bytes], console: IO[str] | None, edit: Callable[[str], str]) -> None:
    """Copies a process's output, so that a console that has closed cannot fail its `print`."""
    with source:
        while line := source.readline(_LONGEST_LINE):
            line = os.fsencode(edit(os.fsdecode(line)))
            with suppress(OSError, ValueError):
                while line and console:
                    line = line[os.write(console.fileno(), line) :]


def _kill(child: subprocess.Popen[bytes], relays: list[threading.Thread]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    for relay in relays:
        relay.join(1)  # A daemon that the function started may hold the pipe open.


class Handle:
    """The process leads a group: Ctrl-C is left to the driver, and its children end with it.

    `send` and `receive` raise `BlockingIOError` if it stalls in the middle of a message.
    """

    def __init__(self, environment: dict[str, str], redact: Callable[[str], str]) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            child = self._child = subprocess.Popen(
                [sys.executable, "-uc", _START, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        streams = (child.stdout, sys.__stdout__, str), (child.stderr, sys.__stderr__, redact)
        relays = [threading.Thread(target=_relay, args=x, daemon=True) for x in streams]
        for relay in relays:
            relay.start()
        self.stop = weakref.finalize(self, _kill, child, relays)
        self.owed: set[int] = set()
        self.silence = 0.0
        """The seconds that the driver has waited for its next answer."""

    def send(self, message: Any, numbers: Iterable[int], timeout: float) -> None:
        self.owed, self.silence = set(numbers), 0.0
        timeval = struct.pack("ll", *divmod(int(timeout * 1e6) + 1, 10**6))
        with socket.fromfd(self.pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as same:
            same.setblocking(True)  # `socket.setdefaulttimeout` would have changed that.
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                same.setsockopt(socket.SOL_SOCKET, option, timeval)
        with suppress(ConnectionError):  # `receive` reports a process that has ended.
            self.pipe.send(message)

    def receive(self) -> tuple[int, Result | str]:
        try:
            number, outcome = self.pipe.recv()
        except BlockingIOError:
            raise
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(5)
            return min(self.owed), f"ended its process, with exit code {self._child.returncode}."
        self.owed.remove(number)
        self.silence = 0.0
        return number, outcome
