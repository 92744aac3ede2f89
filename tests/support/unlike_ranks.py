"""As a script under torchrun: two pipeline stages that hold other layers, on other cards.

It takes a JSON object of model folders, and a file for what each case gave on each rank.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import mcore_trainer

if __name__ == "__main__":
    mcore_trainer.initialize(device="cpu", pp=2)

from mcore_trainer.batch import Batch
from mcore_trainer.config.schema import Actor
from mcore_trainer.models import fused
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling
from mcore_trainer.workers.learner import micro_batches


def _cuts(folder, is_hopper):
    """The kernels' question is answered as this rank's card would."""
    stack = sys.modules.get("mcore_trainer.models.stack", fused)
    by_dtype = {"create": True, "new": lambda _, dtype: is_hopper and dtype.itemsize == 2}
    by_tensor = {"create": True, "new": lambda x: is_hopper and x.element_size() == 2}
    with (
        mock.patch.object(stack, "flash_serves", **by_dtype),
        mock.patch.object(fused, "takes_large_tiles", **by_tensor),
    ):
        model = mcore_trainer.load_model(folder, torch.bfloat16)
        batch = Batch(torch.arange(25).repeat(4), torch.full([4], 25), torch.full([4], 4))
        runs = micro_batches(model, batch, Actor(ppo_max_token_len_per_gpu=70))
    return [run.stop for run in runs]


def on_hoppers(folder):
    return _cuts(folder, True)


def on_two_kinds_of_card(folder):
    return _cuts(folder, dist.get_rank() == 0)


def graphs(folder):
    """The decoding steps that a GPU would capture. A capture runs all stages' collectives."""
    engine = Engine(mcore_trainer.load_model(folder), max_length=40)
    engine.generate([list(range(20)), list(range(9))], 4, Sampling(5))
    return [[rows, bundles] for rows, _, bundles in engine.runner._steppers]


if __name__ == "__main__":
    seen = {case: globals()[case](folder) for case, folder in json.loads(sys.argv[1]).items()}
    Path(sys.argv[2], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
