"""As a script under torchrun: two ranks that hold other layers or experts, on other cards.

It takes a JSON object of each case's model folder, and a folder for what the cases gave.
"""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import mcore_trainer

if __name__ == "__main__":
    mcore_trainer.initialize(device="cpu", pp=2)

from megatron.core import parallel_state

from mcore_trainer.batch import Batch
from mcore_trainer.config.schema import Actor
from mcore_trainer.errors import InputError
from mcore_trainer.models import fused
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling
from mcore_trainer.workers.learner import micro_batches

from .peak import Peak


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


def shared_indices(folder):
    """The refusal, and then the sampler's and the learner's log-probs under the split it names."""
    try:
        mcore_trainer.load_model(folder)
    except InputError as error:
        message = str(error)
    else:
        return None
    split = {name: int(count) for name, count in re.findall(r"(num_layers_\w+)=(\d+)", message)}
    model, prompt = mcore_trainer.load_model(folder, **split), list(range(20))
    (made,) = Engine(model, max_length=40).generate([prompt], 1, Sampling(5))
    (scores,) = mcore_trainer.log_probs(model, [torch.tensor([*prompt, *made.tokens])])
    return message, list(made.log_probs), scores[-5:].tolist()


def _lay_out(**sizes):
    """The cases that need pipeline stages must have run by now."""
    parallel_state.destroy_model_parallel()
    mcore_trainer.initialize(**sizes)


def draws(folder):
    """Other seeds stand for the other rounding of another card."""
    _lay_out(tp=2)
    model = mcore_trainer.load_model(folder)
    if hasattr(model, "stack"):
        model.stack = model.stack._replace(has_one_kind_of_card=False)
    (made,) = Engine(model, max_length=20, seed=dist.get_rank()).generate([[5, 6]], 1, Sampling(8))
    return list(made.tokens)


def prefills(folder):
    """A rollout's peak memory and log-probs, without and with expert parallelism."""
    seen = []
    for ep in (1, 2):
        _lay_out(ep=ep)
        engine = Engine(mcore_trainer.load_model(folder), max_length=20, max_prefill_tokens=256)
        prompts = [[(i + dist.get_rank()) * j % 97 for j in range(17)] for i in range(16)]
        with Peak() as peak:
            made = engine.generate(prompts, 1, Sampling(2, 0.0))
        seen.append([peak.most, [list(x.log_probs) for x in made]])
    return seen


if __name__ == "__main__":
    seen = {case: globals()[case](folder) for case, folder in json.loads(sys.argv[1]).items()}
    Path(sys.argv[2], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
