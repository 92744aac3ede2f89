"""The order of the prompts."""

from collections import Counter
from itertools import islice

import pytest

from mcore_trainer.config import read_config
from mcore_trainer.config.schema import Data
from mcore_trainer.epochs import Position, batches, last_step


def test_each_epoch_is_a_new_order_of_full_batches():
    stream = batches(list(range(10)), Data(train_files="x", train_batch_size=4), 1, Position())
    epochs, rows, _ = zip(*islice(stream, 4), strict=True)
    assert epochs == (0, 0, 1, 1)
    assert len({*rows[0], *rows[1]}) == 8
    assert rows[:2] != rows[2:]


@pytest.mark.parametrize("shuffle", [True, False])
def test_batches_go_on_from_any_point(shuffle):
    inputs = list(range(11)), Data(train_files="x", train_batch_size=3, shuffle=shuffle), 5
    unbroken = list(islice(batches(*inputs, Position()), 14))
    for taken, draw in enumerate(unbroken, 1):
        assert list(islice(batches(*inputs, draw.next), 14 - taken)) == unbroken[taken:]
    assert next(batches(*inputs, Position(10**12))).epoch == 10**12


@pytest.mark.parametrize(("before", "after"), [(8, 16), (16, 8), (5, 16), (16, 5), (1, 80)])
def test_a_new_batch_size_takes_every_row_once_an_epoch(before, after):
    def config(size):
        keys = "data.train_batch_size", "actor_rollout_ref.actor.ppo_mini_batch_size"
        settings = [
            "data.train_files=x",
            "actor_rollout_ref.model.path=x",
            "trainer.total_epochs=2",
        ]
        return read_config(None, [*settings, *(f"{key}={size}" for key in keys)])

    rows, first, second = list(range(80)), config(before), config(after)
    for step in range(1, last_step(80, first) + 1):
        draws = list(islice(batches(rows, first.data, 0, Position()), step))
        left = last_step(80, second, step, draws[-1].next) - step
        draws += islice(batches(rows, second.data, 0, draws[-1].next), left)
        assert Counter(row for x in draws for row in x.prompts) == dict.fromkeys(rows, 2)
