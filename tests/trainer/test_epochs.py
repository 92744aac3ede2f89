"""The order of the prompts."""

from functools import partial
from itertools import islice

import pytest

from mcore_trainer.config.schema import Data
from mcore_trainer.epochs import batches


def test_each_epoch_is_a_new_order_of_full_batches():
    stream = batches(list(range(10)), Data(train_files="x", train_batch_size=4), seed=1)
    epochs, rows = zip(*islice(stream, 4), strict=True)
    assert epochs == (0, 0, 1, 1)
    assert len({*rows[0], *rows[1]}) == 8
    assert rows[:2] != rows[2:]


@pytest.mark.parametrize("shuffle", [True, False])
def test_batches_go_on_from_any_point(shuffle):
    config = Data(train_files="x", train_batch_size=3, shuffle=shuffle)
    stream = partial(batches, list(range(11)), config, 5)
    unbroken = list(islice(stream(), 14))
    for taken in range(10):
        assert list(islice(stream(taken), 14 - taken)) == unbroken[taken:]
    assert next(stream(3 * 10**12))[0] == 10**12
