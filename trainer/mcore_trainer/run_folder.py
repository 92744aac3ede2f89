"""The files of a run: its records and its checkpoints."""

from __future__ import annotations

import fcntl
import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from .checkpoint import Checkpoint, Progress
from .config import Config
from .disk import flush
from .errors import InputError, JobError, reading

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
_CONFIG = "resolved_config.yaml"
_WORKERS = "workers.json"
_LATEST = "latest_checkpointed_iteration.txt"
_STEP = "global_step_"
_UNFINISHED = ".unfinished-"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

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

    def newest(self) -> Checkpoint | None:
        if not (pointer := self.path / _LATEST).is_file():
            return None
        with reading(pointer):
            step = int(pointer.read_text())
        if step not in (steps := self._steps()):
            raise InputError(
                f"{pointer} names step {step}, but there are checkpoints only of {list(steps)}. "
                "Write one of those there, or set trainer.resume_mode=disable."
            )
        return Checkpoint(steps[step])

    def begin(self, config: Config, report: dict[str, Any], start: Checkpoint | None) -> None:
        """Record the config and the workers' versions, and move aside what would be overwritten."""
        if start and start.path.parent.resolve() == self.path.resolve():
            earlier = [path for step, path in self._steps().items() if step > start.progress.step]
            self._point_to(start.progress.step)
            copied = [*self.path.glob(METRICS)]
        else:
            names = (_LATEST, METRICS, TENSORBOARD, _CONFIG, _WORKERS, f"{_STEP}*")
            earlier, copied = [path for name in names for path in self.path.glob(name)], []
        if earlier:
            aside = next(p for n in count(1) if not (p := self.path / f"earlier_{n}").exists())
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            for path in copied:
                shutil.copy(path, aside)
            logger.warning("Moved the files of an earlier run to %s.", aside)
        resolved = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        (self.path / _CONFIG).write_text(resolved)
        (self.path / _WORKERS).write_text(json.dumps(report, indent=2))

    @contextmanager
    def saving(self, progress: Progress, keep: int | None) -> Iterator[Path]:
        """The block fills a folder. Only when that is whole does it count, and do older ones go."""
        self._sweep()
        staging = self.path / f"{_UNFINISHED}{secrets.token_hex(4)}"
        try:
            staging.mkdir()
            yield staging
            progress.write(staging)
            for path in (*staging.rglob("*"), staging):
                flush(path)
            self._discard(self._steps().get(progress.step))  # Whole, but never pointed to.
            staging.rename(self.path / f"{_STEP}{progress.step}")
            self._point_to(progress.step)
            for old in list(self._steps().values())[:-keep] if keep else ():
                self._discard(old)
        except OSError as error:
            raise JobError(
                f"Could not save step {progress.step} in {self.path}: {error}\n"
                "The earlier checkpoints are intact."
            ) from error
        finally:
            self._sweep()

    def _steps(self) -> dict[int, Path]:
        """The checkpoints, oldest first."""
        found = {x.name.removeprefix(_STEP): x for x in self.path.glob(f"{_STEP}*")}
        return dict(sorted((int(k), path) for k, path in found.items() if k.isdecimal()))

    def _point_to(self, step: int) -> None:
        (new := self.path / f".{_LATEST}").write_text(str(step))
        for path in (new, self.path):
            flush(path)
        new.replace(self.path / _LATEST)
        flush(self.path)

    def _discard(self, checkpoint: Path | None) -> None:
        """At one stroke, so that no half-deleted folder passes for a checkpoint."""
        if checkpoint:
            checkpoint.rename(self.path / f"{_UNFINISHED}{secrets.token_hex(4)}")

    def _sweep(self) -> None:
        for path in self.path.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(path, ignore_errors=True)


def find_checkpoint(path: str | Path) -> Checkpoint:
    """A run's newest checkpoint, or else the one at this very path."""
    folder = RunFolder(path)
    return folder.newest() or Checkpoint(folder.path)
