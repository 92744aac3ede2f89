"""One `global_step_N` folder: its manifest, and whether its files are as they were saved."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from . import checksums
from .errors import InputError, reading

FORMAT = 3
ACTOR_MODEL = "actor/model/huggingface"
MANIFEST = "checkpoint.json"
_READABLE = (2, FORMAT)


@dataclass(frozen=True)
class Progress:
    """The driver's part of a checkpoint. All random numbers follow from `step`."""

    step: int
    epoch: int = 0
    prompts_taken: int = 0
    """The prompts taken in that epoch."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of that step, which may not have been logged yet."""
    ppo: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings by key, for telling what a resumed job does differently."""
    base_models: dict[str, str] = field(default_factory=dict)
    """For each role, the checksum of the weights that it began with."""
    origin: dict[str, str] = field(default_factory=dict)
    """The `path` and the `checksum` of the `trainer.resume_from_path` that the job was given."""


class DamagedFile(InputError):
    def __init__(self, checkpoint: Path, name: str, problem: str) -> None:
        super().__init__(f"The checkpoint is damaged: {checkpoint / name} {problem}.")
        self.name = name


def write_manifest(folder: Path, progress: Progress, map_: checksums.Map) -> None:
    """Describe a folder that holds all other files of a checkpoint."""
    names = _files_in(folder)
    files = dict(zip(names, map_(checksums.of_file, [folder / x for x in names]), strict=True))
    manifest = {"format": FORMAT, **asdict(progress), "files": files}
    sealed = manifest | {"checksum": checksums.of_value(manifest)}
    (folder / MANIFEST).write_text(json.dumps(sealed, indent=2))


def _files_in(folder: Path) -> list[str]:
    return sorted(str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file())


class Checkpoint:
    """Format 2 differs from 3 only in its manifest, which has no checksums and no base model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / MANIFEST).is_file():
            raise InputError(f"{path} holds no checkpoint of this trainer: {MANIFEST} is missing.")
        with reading(path / MANIFEST):
            manifest = json.loads((path / MANIFEST).read_bytes())
            self.format = int(manifest["format"])
        if self.format not in _READABLE:
            advice = "; upgrade mcore-compat" if self.format > FORMAT else ""
            raise InputError(
                f"{path} has format {self.format}{advice}. This release reads formats {_READABLE}."
            )
        recorded = manifest.pop("checksum", None)
        self.checksum = checksums.of_value(manifest)
        if self.format > 2 and recorded != self.checksum:
            raise DamagedFile(path, MANIFEST, "does not match its checksum")
        self._files: dict[str, str] = manifest.get("files", {})
        with reading(path / MANIFEST):
            self.progress = TypeAdapter(Progress).validate_python(manifest)

    def files(self, part: str) -> list[str]:
        """The names of the files that were saved in one of the checkpoint's folders."""
        return [x for x in self._files or _files_in(self.path) if Path(x).is_relative_to(part)]

    def verify(self, names: Sequence[str], map_: checksums.Map, copy: Path | None = None) -> None:
        """Refuse files that are missing or changed. With `copy`, check their copies there."""
        paths = {name: (copy or self.path) / name for name in names if name in self._files}
        for name, path in paths.items():
            if not path.is_file():
                raise DamagedFile(self.path, name, "is missing")
        for name, found in zip(paths, map_(checksums.of_file, [*paths.values()]), strict=True):
            if found != self._files[name]:
                raise DamagedFile(self.path, name, "does not match its checksum")
