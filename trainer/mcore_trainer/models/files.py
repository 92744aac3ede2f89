"""Whole tensors in safetensors files, read and written by ranks that each hold only a part."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import mcore_compat
from mcore_compat.collectives import from_each

from ..disk import flush
from ..errors import reading
from ..spans import runs_within
from .source import INDEX, WEIGHTS

SHARD_BYTES = 4 * 2**30
MISSING = -torch.inf
"""What a rank puts where it does not hold a tensor's values."""
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}

Tensors = dict[str, torch.Tensor]


class Reader:
    """Tensors are mapped from their files, so only what is used is read."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.homes: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in files:
            with reading(path), safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118
                    # transformers stores empty tensors for zero shared experts.
                    if all(shape := tuple(file.get_slice(name).get_shape())):
                        self.homes[name], self.shapes[name] = path, shape

    def __getitem__(self, name: str) -> torch.Tensor:
        with safe_open(self.homes[name], framework="pt") as file:
            return file.get_tensor(name)


@contextmanager
def together() -> Iterator[None]:
    """For file work without collectives: a failure on one rank is raised on all."""
    problem = None
    try:
        yield
    except (OSError, SafetensorError) as error:
        problem = str(error)
    if problem := next(filter(None, from_each(problem, mcore_compat.process_groups().world)), None):
        raise OSError(problem)


class Writer:
    """Each rank writes files of its own. A failure waits for `finish`, which all ranks call."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, dict[str, int]] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        self._failure: Exception | None = None

    def begin(self, outlines: Mapping[str, torch.Tensor]) -> None:
        """Start a file of such tensors, for `put` to fill.

        The library writes only tensors that are all in memory, and one stack of experts may be too
        large for that. So this writes the format's header itself.
        """
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        # With the widest elements first, every tensor is aligned.
        for name, x in sorted(outlines.items(), key=lambda item: -item[1].itemsize):
            starts[name], end = end, end + x.nbytes
            offsets = [starts[name], end]
            header[name] = {"dtype": _DTYPES[x.dtype], "shape": x.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path = self._new_file(outlines)
        self._places = {name: (path, 8 + len(text) + start) for name, start in starts.items()}
        self._attempt(lambda: path.write_bytes(len(text).to_bytes(8, "little") + text))

    def put(self, name: str, values: torch.Tensor, index: int = 0) -> None:
        """A tensor on the CPU that `begin` has named, or the slice of it at `index`."""
        path, start = self._places[name]

        def write() -> None:
            with path.open("r+b") as file:
                file.seek(start + index * values.nbytes)
                file.write(values.reshape(-1).view(torch.uint8).numpy().data)

        self._attempt(write)

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Write tensors that only this rank has."""
        items = list(tensors.items())
        for run in runs_within([x.nbytes for x in tensors.values()], SHARD_BYTES):
            path = self._new_file(part := dict(items[run]))
            self._attempt(partial(save_file, part, path, metadata={"format": "pt"}))

    def finish(self) -> None:
        """Give the files transformers' names, and their index."""
        world = mcore_compat.process_groups().world
        with together():
            if self._failure:
                raise self._failure
            for path in self._files:
                flush(path)
        files = {k: v for theirs in from_each(self._files, world) for k, v in theirs.items()}
        with together():
            if world.rank() == 0:
                self._publish(files)

    def _new_file(self, tensors: Mapping[str, torch.Tensor]) -> Path:
        path = self._folder / f"part-{dist.get_rank()}-{len(self._files)}"
        self._files[path] = {name: x.nbytes for name, x in tensors.items()}
        self._attempt(lambda: self._folder.mkdir(parents=True, exist_ok=True))
        return path

    def _attempt(self, work: Callable[[], object]) -> None:
        """After a failure this rank goes on without writing: the others still need its parts."""
        try:
            if not self._failure:
                work()
        except (OSError, SafetensorError) as error:
            self._failure = error

    def _publish(self, files: dict[Path, dict[str, int]]) -> None:
        homes: dict[str, str] = {}
        for number, (path, sizes) in enumerate(files.items(), 1):
            name = f"model-{number:05}-of-{len(files):05}.safetensors"
            path.rename(self._folder / (name if len(files) > 1 else WEIGHTS))
            homes |= dict.fromkeys(sizes, name)
        if len(files) > 1:
            total = sum(size for sizes in files.values() for size in sizes.values())
            index = {"metadata": {"total_size": total}, "weight_map": homes}
            (self._folder / INDEX).write_text(json.dumps(index, indent=2))
