"""The files that an entry of `data.train_files` or `data.val_files` stands for."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from .errors import InputError, reading
from .rows import SUFFIXES

# The datasets library writes these beside the data.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval"}


def data_files(entry: str) -> list[Path]:
    """A file, or else the shards in a folder or under a glob, in the order of their names."""
    path = Path(entry).expanduser()
    with reading(path):
        exists = path.exists()
    if path.is_dir():
        shards = _in_folder(path)
    elif exists or not glob.has_magic(entry):
        return [path]
    else:
        # Path.glob takes no absolute pattern, and would match hidden files.
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        shards = [x for match in matches for x in _matched(match)]
    if not shards:
        raise InputError(f"{entry} holds no file that ends in one of {', '.join(SUFFIXES)}.")
    # Links and overlapping matches may lead to one file in several ways.
    shards = list({x.parent.resolve() / x.name: x for x in sorted(shards)}.values())
    _refuse_copies(entry, shards)
    return shards


def _is_shard(path: Path) -> bool:
    """A name such as `a.jsonl.gz` counts, so that it is refused and not passed over."""
    return path.name not in _METADATA and any(x.lower() in SUFFIXES for x in path.suffixes)


def _matched(path: Path) -> list[Path]:
    if path.is_dir():
        return _in_folder(path)
    return [path] if _is_shard(path) else []


def _in_folder(folder: Path) -> list[Path]:
    """Hidden names, and those that start with `_`, belong to the tools that wrote the shards."""
    # Path.rglob would pass over a linked folder.
    names = sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True)))  # noqa: PTH207
    names = [x for x in names if _is_shard(x) and not (folder / x).is_dir()]
    names = [x for x in names if not any(part.startswith("_") for part in x.parts)]
    held_out = [x for x in names if _HELD_OUT & set(re.findall("[a-z]+", str(x).lower()))]
    if held_out and (others := [x for x in names if x not in held_out]):
        raise InputError(
            f"{folder} holds more than one split: {others[0]} and {held_out[0]}. Name the files "
            "that you mean, or a glob."
        )
    return [folder / x for x in names]


def _refuse_copies(entry: str, shards: list[Path]) -> None:
    first: dict[Path, Path] = {}
    for shard in shards:
        if (other := first.setdefault(shard.with_suffix(""), shard)) != shard:
            raise InputError(
                f"{entry} holds both {other.name} and {shard.name}, which may be the same rows. "
                "Name the files that you mean, or a narrower glob."
            )
