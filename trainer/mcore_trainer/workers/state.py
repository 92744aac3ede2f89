"""A learner's part of a checkpoint: fp32 weights and Adam's state.

Every tensor is stored whole and under transformers' name, so neither the parallel layout nor the
release of mcore leaves a trace in the files.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from pydantic import BaseModel, NonNegativeInt

import mcore_compat
from mcore_compat.collectives import from_each
from mcore_compat.optimizer import Optimizer, Slot

from ..errors import InputError, JobError, reading
from ..models.files import MISSING, Reader, together
from ..models.model import Model
from ..models.shards import Outline, Shard
from ..models.source import weight_files
from ..models.transfer import read_shards, write_shards
from ..resume import WEIGHTS_ONLY

_FOLDERS = {
    "weight": "weights",
    "exp_avg": "optimizer/exp_avg",
    "exp_avg_sq": "optimizer/exp_avg_sq",
}
_COUNTS = "counts.json"


class _Counts(BaseModel):
    updates: NonNegativeInt
    schedule: NonNegativeInt


def save_state(model: Model, optimizer: Optimizer, folder: Path) -> None:
    if any(from_each(optimizer.is_torn, mcore_compat.process_groups().world)):
        raise JobError("An optimizer step broke off half-way, so the weights cannot be saved.")
    slots, shards = optimizer.slots(), model.trained_shards()
    for kind, name in _FOLDERS.items():
        values = partial(_held, slots, kind)
        write_shards(model, shards, values, folder / name, dtype=torch.float32)
    with together():
        if mcore_compat.process_groups().world.rank() == 0:
            counts = _Counts(updates=optimizer.updates, schedule=optimizer.schedule.num_steps)
            (folder / _COUNTS).write_text(counts.model_dump_json())


def _held(slots: dict[torch.Tensor, Slot], kind: str, shard: Shard) -> torch.Tensor | None:
    if (slot := slots.get(shard.tensor)) is None:
        return None
    values = torch.full_like(shard.tensor, MISSING, dtype=torch.float32)
    values.view(-1)[slot.span] = slot.tensors[kind]
    return values


@torch.no_grad()
def load_state(model: Model, optimizer: Optimizer, folder: Path, *, weights_only: bool) -> None:
    """Into a learner that has made no update."""
    slots = optimizer.slots()
    for kind, name in list(_FOLDERS.items())[: 1 if weights_only else None]:
        try:
            for shard, values in _read(model, folder / name):
                if kind == "weight":
                    shard.tensor.copy_(values)
                if slot := slots.get(shard.tensor):
                    slot.tensors[kind].copy_(values.flatten()[slot.span])
        except InputError as error:
            raise InputError(f"Cannot resume. {error} {_way_out(kind)}") from error
    with reading(folder / _COUNTS):
        counts = _Counts.model_validate_json((folder / _COUNTS).read_bytes())
    optimizer.restart_at(updates=0 if weights_only else counts.updates)
    optimizer.advance_schedule(counts.schedule)


def _read(model: Model, folder: Path) -> Iterator[tuple[Shard, torch.Tensor]]:
    shards = model.trained_shards()
    outline = Outline.of(shards.values(), torch.float32)
    files = Reader(weight_files(folder))
    wanted = {name: part.shape for name, part in model.parts(outline.tensors).items()}
    if differing := sorted(wanted.items() ^ files.shapes.items()):
        name = differing[0][0]
        stored, own = (shapes.get(name, "absent") for shapes in (files.shapes, wanted))
        raise InputError(f"{name} is {stored} in {folder}, but {own} in this job.")
    return read_shards(model, shards, outline, files.__getitem__)


def _way_out(kind: str) -> str:
    if kind != "weight":
        return WEIGHTS_ONLY
    return (
        "To start a new run from the actor's weights only, export the checkpoint, and give that as "
        "actor_rollout_ref.model.path with another trainer.default_local_dir."
    )
