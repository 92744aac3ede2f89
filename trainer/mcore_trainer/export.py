"""Copies a checkpoint's actor into a folder of its own."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path

from safetensors import safe_open

from .checkpoint import ACTOR_MODEL, Checkpoint
from .checksums import in_threads
from .errors import InputError, reading
from .models.export_config import with_transformers_4_keys
from .models.fp8 import SCALES, quantize_folder
from .models.source import weight_files

_STAGING = ".exporting-"
_CONFIG = "config.json"


def export(checkpoint: Checkpoint, target: Path, *, fp8: bool = False) -> None:
    """The folder itself stays, as it may be a link, a mount point or the working folder."""
    target = target.resolve()
    if target.is_file() or any(not x.name.startswith(_STAGING) for x in target.glob("*")):
        raise InputError(f"{target} is in use; export into a new or empty folder.")
    _check_readable(checkpoint.path / ACTOR_MODEL)
    if fp8 and not (checkpoint.path / ACTOR_MODEL / SCALES).exists():
        raise InputError(f"--fp8 needs a run from an FP8 model, and {checkpoint.path} is not one.")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=_STAGING) as staging:
        model = _verified_copy(checkpoint, Path(staging))
        if checkpoint.format == 2:  # It holds the config as transformers 5 writes it.
            config = with_transformers_4_keys(json.loads((model / _CONFIG).read_bytes()))
            (model / _CONFIG).write_text(json.dumps(config, indent=2))
        if fp8:
            quantize_folder(model)
        (model / SCALES).unlink(missing_ok=True)
        # No reader takes the folder for a model before its config is there.
        for path in sorted(model.iterdir(), key=lambda x: x.name == _CONFIG):
            path.rename(target / path.name)


def _check_readable(model: Path) -> None:
    """This finds a missing or truncated file at once, also where there are no checksums."""
    with reading(model / _CONFIG):
        json.loads((model / _CONFIG).read_bytes())
    for path in weight_files(model):
        with reading(path), safe_open(path, framework="numpy"):
            pass


def _verified_copy(checkpoint: Checkpoint, folder: Path) -> Path:
    """The copies get new permissions, because the run may be read-only."""
    names = checkpoint.files(ACTOR_MODEL)
    for name in filter(lambda x: (checkpoint.path / x).exists(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.path / name, folder / name)
    checkpoint.verify(names, in_threads, copy=folder)
    return folder / ACTOR_MODEL
