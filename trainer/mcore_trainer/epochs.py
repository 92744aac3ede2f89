"""The order in which a run takes its prompts, from any point and with any batch size."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import NamedTuple

from .config.schema import Config, Data
from .data import Prompt


class Position(NamedTuple):
    epoch: int = 0
    taken: int = 0
    """The prompts taken in that epoch."""


class Draw(NamedTuple):
    epoch: int
    prompts: list[Prompt]
    next: Position


def _epoch_length(rows: int, config: Data) -> int:
    """As in verl, the remainder that fills no batch is left out."""
    return rows - rows % config.train_batch_size


def batches(prompts: list[Prompt], config: Data, seed: int, start: Position) -> Iterator[Draw]:
    """Batches without end. After a change of size, a short first one keeps the others full."""
    size, length = config.train_batch_size, _epoch_length(len(prompts), config)
    epoch, taken = start
    while True:
        shuffler = random.Random(f"{seed}/{epoch}")
        order = shuffler.sample(prompts, len(prompts)) if config.shuffle else prompts
        while taken < length:
            first, taken = taken, taken - taken % size + size
            after = Position(epoch, taken) if taken < length else Position(epoch + 1)
            yield Draw(epoch, order[first:taken], after)
        epoch, taken = epoch + 1, 0


def last_step(rows: int, config: Config, step: int = 0, at: Position | None = None) -> int:
    """The last step of a run that is `at` a position after `step`.

    As in verl, whichever of `total_epochs` and `total_training_steps` comes first ends it.
    """
    size, (epoch, taken) = config.data.train_batch_size, at or Position()
    per_epoch = rows // size
    left = (config.trainer.total_epochs - epoch) * per_epoch - min(taken // size, per_epoch)
    by_epochs = step + max(left, 0)
    return min(by_epochs, config.trainer.total_training_steps or by_epochs)
