"""Keeps a closed pipe, a closed terminal or a full disk behind the console from ending a job."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)  # A full non-blocking pipe gives None.
        except OSError:
            return len(data)


@contextmanager
def lossy_console() -> Iterator[None]:
    """Inside the block, what cannot be written to the process's own streams is dropped."""
    streams = [
        (sys.stdout, sys.__stdout__, redirect_stdout),
        (sys.stderr, sys.__stderr__, redirect_stderr),
    ]
    with ExitStack() as stack:
        for current, own, redirect in streams:
            if own and current is own:
                file = _LossyFile(own.fileno(), "w", closefd=False)
                text = io.TextIOWrapper(file, own.encoding, "backslashreplace", write_through=True)
                stack.enter_context(redirect(text))
        yield
