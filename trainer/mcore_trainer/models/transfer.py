"""Between each rank's shards, and whole tensors under the names that the source gives them.

Beside a copy of its own shard, a device holds at most one layer's matrix when reading, and
`CHUNK_BYTES` when writing. Stacked experts move one at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from pathlib import Path

import torch
import torch.distributed as dist

from mcore_compat import process_groups

from ..spans import runs_within
from . import files
from .files import MISSING, Tensors, Writer
from .model import Model
from .shards import Outline, Shard

CHUNK_BYTES = 2**27
Values = Callable[[Shard], torch.Tensor | None]
Decode = Callable[[str, torch.Tensor, int | slice], torch.Tensor]
"""From a stored tensor's name, the tensor and an index to the real values at that index."""


def read_shards(
    model: Model,
    shards: Mapping[str, Shard],
    outline: Outline,
    read: Callable[[str], torch.Tensor],
    decode: Decode = lambda _, stored, index: stored[index],
) -> Iterator[tuple[Shard, torch.Tensor]]:
    """Each shard with its stored values. `read` maps a tensor, of which only a part may be used."""

    def real(name: str, index: int | slice = slice(None)) -> torch.Tensor:
        return decode(name, read(name), index)

    def whole(name: str) -> torch.Tensor:
        if stack := model.stored.stack_of(name):
            return real(*stack)
        like = outline.tensors[name]
        (stored_name, part), *others = model.parts({name: like}).items()
        if not others and [view.shape for view in part.views] == [like.shape]:
            return real(stored_name)  # It is stored as mcore holds it, so it is cut where it lies.
        joined = torch.empty_like(like, device=model.device)
        for stored_name, part in model.parts({name: joined}).items():
            part.write(real(stored_name).to(model.device))
        return joined

    for name, shard in shards.items():
        yield shard, shard.cut(whole(name)).to(model.device, outline.tensors[name].dtype)


@torch.no_grad()
def write_shards(
    model: Model,
    shards: Mapping[str, Shard],
    values: Values,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    extra: Tensors | None = None,
) -> None:
    """All ranks call it. `values` gives None, or a tensor with `MISSING` where others fill in."""
    stage, writer = process_groups().stage, Writer(folder)

    def gather(name: str, like: torch.Tensor, target: int) -> torch.Tensor | None:
        """The whole tensor, in the host memory of the stage's rank `target`."""
        own = values(shards[name]) if name in shards else None
        whole = torch.empty_like(like, device="cpu") if stage.rank() == target else None
        step = max(CHUNK_BYTES * len(like) // like.nbytes, 1)
        for start in range(0, len(like), step):
            rows = range(start, min(start + step, len(like)))
            if own is None:
                chunk = torch.full_like(like[: len(rows)], MISSING, device=model.device)
            else:
                chunk = shards[name].rows(own, rows, MISSING)
            if stage.size() > 1:
                dist.reduce(chunk, op=dist.ReduceOp.MAX, group=stage, group_dst=target)
            if whole is not None:
                whole[rows.start : rows.stop] = chunk
            del chunk  # The next one takes its memory.
        return whole

    def write(name: str, whole: torch.Tensor) -> None:
        if stack := model.stored.stack_of(name):
            writer.put(stack[0], whole, index=stack[1])
            return
        for stored_name, part in model.parts({name: whole}).items():
            writer.put(stored_name, part.read(copy=False))

    plan = _plan_files(model, Outline.of(shards.values(), dtype))
    for first in range(0, len(plan), stage.size()):
        at_once = plan[first : first + stage.size()]
        if stage.rank() < len(at_once):
            parts = model.parts(at_once[stage.rank()])
            writer.begin({name: x.views[0].new_empty(x.shape) for name, x in parts.items()})
        # Each of these ranks gets one tensor, and then they all write at the same time.
        for turn in zip_longest(*(file.items() for file in at_once)):
            got = [(x[0], gather(x[0], x[1], target)) for target, x in enumerate(turn) if x]
            for name, whole in got:
                if whole is not None:
                    write(name, whole)
    writer.add(extra or {})
    writer.finish()


def _plan_files(model: Model, outline: Outline) -> list[Tensors]:
    """The outlines of this stage's mcore tensors, by the file that they go into."""
    groups, units = process_groups(), model.stored.units(outline.of_stage())
    sizes = [sum(x.nbytes for x in unit.values()) for unit in units]
    budget = min(files.SHARD_BYTES, sum(sizes) / (groups.tp.size() * groups.ep.size()))
    return [{k: v for x in units[run] for k, v in x.items()} for run in runs_within(sizes, budget)]
