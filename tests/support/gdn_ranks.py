"""Under torchrun: a GDN layer over two tensor ranks. Takes a patch, a state and its result."""

import sys

import torch
from torch.testing import assert_close

import mcore_trainer

mcore_trainer.initialize("cpu", tp=2)

from support.gdn import gdn_layer, layer_outcome  # noqa: E402
from support.patches import assert_needed  # noqa: E402

state, expected = map(torch.load, sys.argv[2:])
SECTIONS = {"in_proj.weight": [32, 32, 128, 128, 4, 4], "conv1d.weight": [32, 32, 128]}


def own(name, tensor):
    if "norm" in name or name in ("output", "input"):
        return tensor
    dim, rank = int(name == "out_proj.weight"), torch.distributed.get_rank()
    sections = tensor.split(SECTIONS.get(name, tensor.shape[dim]), dim)
    return torch.cat([x.chunk(2, dim)[rank] for x in sections], dim)


def run(split):
    layer = gdn_layer(linear_decoupled_in_proj=split)
    layer.load_state_dict({name: own(name, x) for name, x in state.items()}, strict=False)
    actual = layer_outcome(layer)
    if getattr(layer.out_norm.weight, "sum_gradients_across_tp_domain", False):
        torch.distributed.all_reduce(actual["out_norm.weight"])  # As the schedule's last step does.
    if split:
        actual["in_proj.weight"] = torch.cat(
            [actual.pop(f"in_proj_{x}.weight") for x in ("qkvz", "ba")]
        )
    assert_close(actual, {name: own(name, x) for name, x in expected.items()}, atol=1e-4, rtol=1e-4)


run(split=True)
assert_needed(sys.argv[1], lambda: run(split=False), AssertionError, "not close")
