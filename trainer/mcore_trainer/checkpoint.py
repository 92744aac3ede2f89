"""One `global_step_N` folder."""

from __future__ import annotations

import json
import shutil
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .errors import InputError, reading

FORMAT = 2
ACTOR_MODEL = "actor/model/huggingface"
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Progress:
    """The driver's part. All random numbers follow from `step`."""

    step: int
    epoch: int = 0
    prompts_taken: int = 0
    """In that epoch."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Of that step, which may not have been logged yet."""
    ppo: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """By key, for telling what a resumed job does differently."""

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=2))


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / MANIFEST).is_file():
            raise InputError(f"{path} holds no checkpoint of this trainer: {MANIFEST} is missing.")
        with reading(path / MANIFEST):
            manifest = json.loads((path / MANIFEST).read_text())
            self._format = int(manifest.pop("format"))
        if self._format > FORMAT:
            raise InputError(f"{path} has format {self._format}; upgrade mcore-compat to read it.")
        with reading(path / MANIFEST):
            self.progress = Progress(**manifest)

    def check_resumable(self) -> None:
        if self._format == 1:
            raise InputError(
                f"{self.path} holds only the actor's weights. To start from them, give "
                f"{self.path / ACTOR_MODEL} as actor_rollout_ref.model.path, with another "
                "trainer.default_local_dir."
            )

    def export(self, target: Path, *, quantize: bool = True) -> None:
        """Copy the actor, in transformers' format."""
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise InputError(f"{target} is in use; export into a new or empty folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".exporting-") as staging:
            model = shutil.copytree(self.path / ACTOR_MODEL, Path(staging, "model"))
            if quantize:
                from .models.fp8 import quantize_folder

                quantize_folder(model)
            model.replace(target)
