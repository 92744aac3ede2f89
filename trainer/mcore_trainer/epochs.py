"""The order in which a run takes its prompts."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import count

from .config.schema import Data
from .data import Prompt


def batches(
    prompts: list[Prompt], config: Data, seed: int, taken: int = 0
) -> Iterator[tuple[int, list[Prompt]]]:
    """Epoch numbers and full batches, without end, from after the first `taken` batches.

    As in verl, an epoch's remainder is left out.
    """
    size = config.train_batch_size
    per_epoch = len(prompts) // size
    first_epoch, skipped = divmod(taken, per_epoch)
    for epoch in count(first_epoch):
        shuffler = random.Random(f"{seed}/{epoch}")
        order = shuffler.sample(prompts, len(prompts)) if config.shuffle else prompts
        for number in range(skipped, per_epoch):
            yield epoch, order[number * size : (number + 1) * size]
        skipped = 0
