"""The errors that the command shows as a message, with no traceback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user supplied cannot be used. The message says what, and where."""


class RewardError(InputError):
    """The reward function gave no score."""


class JobError(RuntimeError):
    """A job that started well cannot go on. The message says why, and what to do."""


class WorkerDied(JobError):
    """The other workers may be waiting for it, so all must be replaced."""


@contextmanager
def out_of_memory(during: str, advice: str) -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise JobError(f"Out of GPU memory in {during}. {advice}\n{error}") from error


@contextmanager
def reading(what: object) -> Iterator[None]:
    """For a library's reader, which may raise anything on a broken file and name none."""
    try:
        yield
    except Exception as error:
        raise InputError(f"Cannot read {what}: {error}") from error
