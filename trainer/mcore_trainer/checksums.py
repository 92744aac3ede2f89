"""Checksums of files and of a model's weights. They show accidents, not forgery."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from .errors import reading

Map = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Calls a function on each item, in this process or spread over the workers."""

_BLOCK = 2**22
_THREADS = 4


def in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The `Map` of this process."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))


def of_value(value: Any) -> str:
    """The checksum of a value as it would be read back from JSON, where every key is a text."""
    stored = json.loads(json.dumps(value))
    return xxh3_128(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def of_file(path: Path) -> str:
    checksum = xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum.update(block)
    return checksum.hexdigest()


def of_weights(model: str, map_: Map) -> str:
    """The identity of a model. It depends on the tensors alone, not on their files or folder."""
    (files,) = map_(_weight_files, [model])
    found = map_(_of_tensors, [(model, file) for file in files])
    return of_value({name: x for tensors in found for name, x in tensors.items()})


def _weight_files(model: str) -> list[str]:
    from .models.source import Source, weight_files

    source = Source.find(model)
    files = [] if source.starts_at_random else weight_files(source.folder)
    return [str(path.relative_to(source.folder)) for path in files]


def _of_tensors(place: tuple[str, str]) -> dict[str, str]:
    """Each node may keep a model from the hub in another folder, so it looks the model up."""
    import torch
    from safetensors import safe_open

    from .models.source import Source

    model, file_name = place
    path, checksums = Source.find(model).folder / file_name, {}
    with reading(path), safe_open(path, framework="pt") as file:
        for name in file.keys():  # noqa: SIM118
            content = file.get_tensor(name).reshape(-1).view(torch.uint8).numpy()
            checksums[name] = xxh3_128(content.data).hexdigest()
    return checksums
