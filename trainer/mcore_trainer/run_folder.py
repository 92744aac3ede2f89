"""The files of a run: its records and its checkpoints."""

from __future__ import annotations

import fcntl
import json
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from .checkpoint import Checkpoint
from .config import Config
from .disk import absolute, flush
from .errors import InputError, JobError, reading

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
_CONFIG = "resolved_config.yaml"
_WORKERS = "workers.json"
LATEST = "latest_checkpointed_iteration.txt"
_STEP = "global_step_"
_UNFINISHED = ".unfinished-"
_ROLLING = "rolling"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = absolute(path)
        self._inputs: set[Path] = set()

    @contextmanager
    def claim(self) -> Iterator[Path]:
        """Keep other jobs out of the folder. Gives the file that does so."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (lock_path := self.path / ".lock").open("a")
        except OSError as error:
            raise InputError(f"trainer.default_local_dir: {error}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another job is writing to {self.path}. Choose another "
                    "trainer.default_local_dir."
                ) from None
            except OSError as error:  # Some cluster file systems have no locks.
                logger.warning("Cannot lock %s against other jobs: %s", self.path, error)
            yield lock_path

    def place_of(self, step: int) -> Path:
        return self.path / f"{_STEP}{step}"

    def newest(self) -> Checkpoint | None:
        if not (pointer := self.path / LATEST).is_file():
            return None
        with reading(pointer):
            step = int(pointer.read_text())
        if step not in (steps := self._steps()):
            raise InputError(
                f"{pointer} names step {step}, but there are checkpoints only of {list(steps)}. "
                "Write one of those there, or set trainer.resume_mode=disable."
            )
        return Checkpoint(steps[step])

    def points_to(self, checkpoint: Checkpoint) -> bool:
        newest = self.newest()
        return newest is not None and newest.checksum == checkpoint.checksum

    def readable(self) -> Iterator[Checkpoint]:
        """The checkpoints that have a whole manifest."""
        for path in self._steps().values():
            with suppress(InputError):
                yield Checkpoint(path)

    def protect(self, inputs: Mapping[str, Sequence[str]], start: int, last: int) -> None:
        """Never move or delete a checkpoint that the job reads. `inputs` has paths by key."""
        steps = {path: step for step, path in self._steps().items()}
        for folder in self.path.glob(f"{_STEP}*"):
            for key, paths in inputs.items():
                if any(_holds(folder, absolute(path)) for path in paths):
                    self._inputs.add(folder)
                    if start < steps.get(folder, 0) <= last:
                        raise InputError(
                            f"{key} lies in {folder}, where this job may save its own step "
                            f"{steps[folder]}. Choose another trainer.default_local_dir."
                        )

    def begin(self, config: Config, report: dict[str, Any], start: Checkpoint | None) -> None:
        """Record the config and the workers' versions, and move aside what would be overwritten."""
        if start and (own := self._entry_of(start)):
            step = start.progress.step
            later = [path for x, path in self._steps().items() if x >= step and path != own]
            self._move_aside(later, copied=[*self.path.glob(METRICS)])
            if not (named := self.place_of(step)).exists():
                named.symlink_to(own.name)  # The pointer can only name a step.
            self._point_to(step)
        else:
            names = (LATEST, METRICS, TENSORBOARD, _CONFIG, _WORKERS, f"{_STEP}*")
            self._move_aside([path for name in names for path in self.path.glob(name)], copied=[])
        (self.path / _CONFIG).write_text(OmegaConf.to_yaml(config.recorded()), encoding="utf-8")
        (self.path / _WORKERS).write_text(json.dumps(report, indent=2))

    @contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """The block fills a folder, which counts as a checkpoint only when it is whole."""
        self._sweep()
        staging = self.path / f"{_UNFINISHED}{secrets.token_hex(4)}"
        try:
            staging.mkdir(parents=True)
            yield staging
            for path in (*staging.rglob("*"), staging):
                flush(path)
            self._discard(self._steps().get(step))  # It is whole, but was never pointed to.
            staging.rename(self.place_of(step))
            self._point_to(step)
        except OSError as error:
            raise JobError(
                f"Could not save step {step} in {self.path}: {error}\n"
                "The earlier checkpoints are intact."
            ) from error
        finally:
            self._sweep()

    def mark_rolling(self, checkpoint: Path) -> None:
        note = "The next checkpoint replaces this one. Delete this file to keep it.\n"
        (checkpoint / _ROLLING).write_text(note)

    def prune(self, keep: int | None) -> None:
        """Leave the `keep` newest checkpoints, and a rolling one if it is the newest of all."""
        paths = [x for x in self._steps().values() if x not in self._inputs]
        lasting = [x for x in paths if not (x / _ROLLING).exists()]
        try:
            for path in set(paths[:-1]) - set(lasting[-keep:] if keep else lasting):
                self._discard(path)
        except OSError as error:
            logger.warning("Could not remove an old checkpoint: %s", error)
        self._sweep()

    def _entry_of(self, checkpoint: Checkpoint) -> Path | None:
        """The entry of this folder that is the checkpoint, by a link or under any name."""
        entries = [self.place_of(checkpoint.progress.step), *self.path.iterdir()]
        return next((x for x in entries if x.resolve() == checkpoint.path.resolve()), None)

    def _move_aside(self, paths: Sequence[Path], copied: Sequence[Path]) -> None:
        if paths := [x for x in paths if x not in self._inputs]:
            aside = next(p for n in count(1) if not (p := self.path / f"earlier_{n}").exists())
            aside.mkdir()
            for path in paths:
                path.rename(aside / path.name)
            for path in copied:
                shutil.copy(path, aside)
            logger.warning("Moved the files of an earlier run to %s.", aside)

    def _steps(self) -> dict[int, Path]:
        """The checkpoints, oldest first."""
        found = {x.name.removeprefix(_STEP): x for x in self.path.glob(f"{_STEP}*")}
        return dict(sorted((int(k), path) for k, path in found.items() if k.isdecimal()))

    def _point_to(self, step: int) -> None:
        (new := self.path / f".{LATEST}").write_text(str(step))
        for path in (new, self.path):
            flush(path)
        new.replace(self.path / LATEST)
        flush(self.path)

    def _discard(self, checkpoint: Path | None) -> None:
        """At one stroke, so that no half-deleted folder passes for a checkpoint."""
        if checkpoint:
            checkpoint.rename(self.path / f"{_UNFINISHED}{secrets.token_hex(4)}")

    def _sweep(self) -> None:
        for path in self.path.glob(f"{_UNFINISHED}*"):
            if path.is_symlink():  # What a link leads to is the user's.
                path.unlink()
            else:
                shutil.rmtree(path, ignore_errors=True)


def _holds(folder: Path, path: Path) -> bool:
    """Whether the path lies in the folder, or it or its files are links that lead there."""
    reached = [*path.parents, path, *(x for x in path.glob("*") if x.is_file())]
    return any(x.resolve().is_relative_to(folder.resolve()) for x in reached)


def find_checkpoint(path: str | Path) -> Checkpoint:
    """A run's newest checkpoint, or else the one at this very path."""
    folder = RunFolder(path)
    return folder.newest() or Checkpoint(folder.path)
