"""The files of a run: its records and its checkpoints."""

from __future__ import annotations

import fcntl
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from .config import Config
from .errors import InputError

logger = logging.getLogger(__name__)

FORMAT = 1
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
_CONFIG = "resolved_config.yaml"
_WORKERS = "workers.json"
_LATEST = "latest_checkpointed_iteration.txt"
_MANIFEST = "checkpoint.json"
ACTOR_MODEL = "actor/model/huggingface"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Keep other jobs out of the folder, and refuse to start afresh where verl would resume."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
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
            if (self.path / _LATEST).exists() and config.trainer.resume_mode == "auto":
                raise InputError(
                    f"{self.path} holds a checkpoint, and runs cannot be resumed. Choose another "
                    "trainer.default_local_dir, or set trainer.resume_mode=disable to move the "
                    "earlier run into a subfolder."
                )
            yield

    def begin(self, config: Config, report: dict[str, Any]) -> None:
        """Record the config and the workers' versions. An earlier run's files are moved aside."""
        names = (METRICS, TENSORBOARD, _CONFIG, _WORKERS, _LATEST, "global_step_*")
        if earlier := [path for name in names for path in self.path.glob(name)]:
            aside = next(p for n in count(1) if not (p := self.path / f"earlier_{n}").exists())
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            logger.warning("Moved the files of an earlier run to %s.", aside)
        resolved = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
        (self.path / _CONFIG).write_text(resolved)
        (self.path / _WORKERS).write_text(json.dumps(report, indent=2))

    def save(self, step: int, save_actor: Callable[[Path], None]) -> None:
        """The pointer to the newest checkpoint moves only once that is whole."""
        folder = self.path / f"global_step_{step}"
        save_actor(folder)
        (folder / _MANIFEST).write_text(json.dumps({"format": FORMAT, "step": step}))
        pointer = folder / _LATEST
        pointer.write_text(str(step))
        pointer.replace(self.path / _LATEST)

    def export(self, target: Path, *, quantize: bool = True) -> Path:
        """Copy the actor of the newest checkpoint, or of this one, and return that checkpoint."""
        folder = self.path
        if (folder / _LATEST).is_file():
            folder /= f"global_step_{(folder / _LATEST).read_text().strip()}"
        if not (folder / _MANIFEST).is_file():
            raise InputError(f"{self.path} holds no checkpoint.")
        if (found := json.loads((folder / _MANIFEST).read_text())["format"]) > FORMAT:
            raise InputError(f"{folder} has format {found}; upgrade mcore-compat to read it.")
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise InputError(f"{target} is in use; export into a new or empty folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".exporting-") as staging:
            model = shutil.copytree(folder / ACTOR_MODEL, Path(staging, "model"))
            if quantize:
                from .models.fp8 import quantize_folder

                quantize_folder(model)
            model.replace(target)
        return folder
