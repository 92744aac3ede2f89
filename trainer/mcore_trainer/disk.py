"""Finding files, and making them last."""

from __future__ import annotations

import os
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> Path:
    """As in a shell, a `~name` that is no user's stays as it is. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of files, would survive a loss of power."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
