"""Between each rank's shards, and whole tensors under the names that the source gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from .files import MISSING, Tensors, Writer
from .model import Model
from .shards import Outline, Shard


def read_shards(
    model: Model, shards: Mapping[str, Shard], outline: Outline, read: Callable[[str], torch.Tensor]
) -> Iterator[tuple[Shard, torch.Tensor]]:
    """Each shard with its stored values. Reads only the tensors that this rank has a part of."""
    for unit in model.stored.units(outline.tensors):
        if own := [shards[name] for name in unit if name in shards]:
            wholes = {name: torch.empty_like(x, device=model.device) for name, x in unit.items()}
            for name, part in model.parts(wholes).items():
                part.write(read(name))
            yield from ((shard, shard.cut(wholes[shard.name])) for shard in own)


def write_shards(
    model: Model,
    shards: Mapping[str, Shard],
    values: Callable[[Shard], torch.Tensor | None],
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    extra: Tensors | None = None,
) -> None:
    """All ranks call it. `values` gives a new tensor, which is `MISSING` where others fill in."""

    def part_of(name: str) -> torch.Tensor | None:
        own = values(shards[name]) if name in shards else None
        return None if own is None else shards[name].spread(own, MISSING)

    def as_stored(wholes: Tensors) -> Tensors:
        return {name: part.read() for name, part in model.parts(wholes).items()}

    writer, outline = Writer(folder), Outline.of(shards.values(), dtype)
    writer.gather(model.stored.units(outline.of_stage()), part_of, model.device, as_stored)
    writer.add(extra or {})
    writer.finish()
