"""The error that the command shows as a message, with no traceback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user supplied cannot be used. The message says what, and where."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """For a library's reader, which may raise anything on a broken file and name none."""
    try:
        yield
    except Exception as error:
        raise InputError(f"Cannot read {what}: {error}") from error
