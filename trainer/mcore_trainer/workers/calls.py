"""Waits for a call on all workers, and turns their failures into the job's errors."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

import torch
from ray.exceptions import ObjectLostError, RayTaskError

from ..errors import InputError, JobError, WorkerDied

logger = logging.getLogger(__name__)

_GRACE_S = 5  # A rank may notice that its peer is gone before Ray does.
_CHECK_EVERY_S = 1


def _is_fatal(error: BaseException) -> bool:
    """Whether a worker, its GPU, its connections or the objects that it held are gone."""
    if not isinstance(error, RayTaskError):  # Ray's own error, and not one that a call raised.
        return True
    by_gloo = "gloo/transport" in str(error.cause)  # It has no class for its errors.
    lost = torch.distributed.DistError, torch.AcceleratorError, ObjectLostError
    return by_gloo or isinstance(error.cause, lost)


class Calls:
    """One call on each worker. `check` raises if Ray itself has ended.

    It waits on futures, because a signal handler that raises inside `ray.get` does not end the
    wait, and comes out as a `SystemError`.
    """

    def __init__(self, references: Sequence[Any], check: Callable[[], None]) -> None:
        self._futures = [reference.future() for reference in references]
        self._check = check

    @property
    def errors(self) -> list[BaseException]:
        return [error for x in self._futures if x.done() and (error := x.exception())]

    @property
    def all_ended(self) -> bool:
        """Whether each call has returned or raised, and its worker can take another."""
        return all(x.done() for x in self._futures) and not any(map(_is_fatal, self.errors))

    def results(self, patience_s: float = 0) -> list[Any]:
        """After an error, the other ranks get only `patience_s`, since they may wait for it."""
        while not self.errors and wait(self._futures, _CHECK_EVERY_S, FIRST_EXCEPTION).not_done:
            self._check()
        if not (errors := self.errors):
            return [future.result() for future in self._futures]
        first = errors[0]
        if isinstance(first, RayTaskError):
            self._wait_for_others(patience_s)
        self._check()
        cause = getattr(first, "cause", None)
        if isinstance(cause, (InputError, JobError, OSError)):
            raise cause from None
        if isinstance(cause, FloatingPointError):
            raise JobError(str(cause)) from None
        if fatal := [error for error in self.errors if _is_fatal(error)]:
            deaths = [error for error in fatal if not isinstance(error, RayTaskError)]
            raise WorkerDied(str(shown := (deaths or fatal)[0])) from shown
        raise first

    def end_within(self, seconds: float) -> bool:
        """Whether all calls return in that time."""
        return not wait(self._futures, seconds, FIRST_EXCEPTION).not_done and not self.errors

    def _wait_for_others(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        pending = wait(self._futures, _GRACE_S).not_done
        if pending and patience_s > _GRACE_S and not any(map(_is_fatal, self.errors)):
            logger.error("A worker has failed. Waiting up to %.0f s for the others.", patience_s)
        while pending and time.monotonic() < deadline and not any(map(_is_fatal, self.errors)):
            self._check()
            pending = wait(pending, _CHECK_EVERY_S).not_done
