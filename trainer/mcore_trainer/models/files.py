"""Whole tensors in safetensors files, read and written by ranks that each hold only a part."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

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
    """Every rank makes the same calls. None holds more than one file's tensors at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._groups = mcore_compat.process_groups()
        self._files: dict[Path, dict[str, int]] = {}
        self._failure: Exception | None = None

    def gather(
        self,
        units: Sequence[Tensors],
        part_of: Callable[[str], torch.Tensor | None],
        device: torch.device,
        convert: Callable[[Tensors], Tensors],
    ) -> None:
        """Write this stage's tensors, which `units` outlines in the groups that `convert` needs.

        `part_of` gives a tensor of the whole shape that may be overwritten, or None.
        """
        stage, sizes = self._groups.stage, [sum(x.nbytes for x in unit.values()) for unit in units]
        shares = self._groups.tp.size() * self._groups.ep.size()
        files = runs_within(sizes, min(SHARD_BYTES, sum(sizes) / shares))
        for first in range(0, len(files), stage.size()):
            held: Tensors = {}
            for writer, run in enumerate(files[first : first + stage.size()]):
                for unit in units[run]:
                    wholes = {}
                    for name, outline in unit.items():
                        if (whole := part_of(name)) is None:
                            whole = torch.full_like(outline, MISSING, device=device)
                        if stage.size() > 1:
                            dist.reduce(whole, op=dist.ReduceOp.MAX, group=stage, group_dst=writer)
                        wholes[name] = whole
                    if writer == stage.rank():
                        held |= {name: x.cpu() for name, x in convert(wholes).items()}
            self._write(held)

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Write tensors that only this rank has."""
        items = list(tensors.items())
        for run in runs_within([x.nbytes for x in tensors.values()], SHARD_BYTES):
            self._write(dict(items[run]))

    def finish(self) -> None:
        """Give the files transformers' names, and their index."""
        world = self._groups.world
        with together():
            if self._failure:
                raise self._failure
        files = {k: v for theirs in from_each(self._files, world) for k, v in theirs.items()}
        with together():
            if world.rank() == 0:
                self._publish(files)

    def _write(self, tensors: Tensors) -> None:
        if not tensors or self._failure:
            return
        path = self._folder / f"part-{dist.get_rank()}-{len(self._files)}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, metadata={"format": "pt"})
            flush(path)
        except (OSError, SafetensorError) as error:  # The others still need this rank's parts.
            self._failure = error
        self._files[path] = {name: x.nbytes for name, x in tensors.items()}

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
