"""GDN's chunked and decoding kernels against the plain recurrence."""

import pytest
import torch
import torch.nn.functional as F

from mcore_compat.kernels.gdn import chunked
from mcore_compat.kernels.gdn.decoding import Gates, Runs, convolve, recur, recur_long
from mcore_patches.check.reference import recurrence, unit
from support.kernels import check, fp32

pytestmark = pytest.mark.usefixtures("on_device")


def boundaries_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


@pytest.mark.parametrize("lengths", [[5, 64, 67], [1, 1], [130, 1, 17]])
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_chunked_rule_equals_the_recurrence(lengths, per_channel):
    def random(width):
        return torch.randn(sum(lengths), 3, width)

    keys, values = (8, 12) if per_channel else (1, 1)
    decay = -torch.tensor([0.01, 1, 300])[:, None] * F.softplus(3 * random(keys))  # Up to -3000.
    gates = decay, random(keys).sigmoid(), random(values).sigmoid()
    inputs = [x.requires_grad_() for x in (unit(random(8)), unit(random(8)), random(12), *gates)]
    parts = zip(*(x.split(lengths) for x in inputs), strict=True)
    outputs, states = zip(*(recurrence(*sequence) for sequence in parts), strict=True)
    (output, state), grad = chunked.delta_rule(*inputs, boundaries_of(lengths)), random(12)
    check(output, torch.cat(outputs))
    check(state, torch.stack(states))
    both = (torch.autograd.grad(x, inputs, grad) for x in (output, torch.cat(outputs)))
    for actual, expected in zip(*both, strict=True):
        check(actual, expected)


def test_the_convolution_stays_within_each_sequence():
    lengths, weight, bias = [2, 1, 9], torch.randn(6, 4), torch.randn(6)
    x = torch.randn(sum(lengths), 6)
    alone = [
        F.conv1d(F.pad(y.T, (3, 0)), weight[:, None], bias, groups=6).T for y in x.split(lengths)
    ]
    check(chunked.causal_conv(x, weight, bias, boundaries_of(lengths)), torch.cat(alone))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("key_width", "value_width", "long"),
    [(128, 128, False), (12, 20, False), pytest.param(128, 128, True, marks=pytest.mark.gpu)],
)
def test_prefill_and_then_decoding(per_channel, key_width, value_width, long, dtype):
    keys, values, lengths = 2 * key_width, 4 * value_width, [1, 1100 if long else 11, 2]
    row = 2 * keys + 2 * values + (2 * keys + values if per_channel else 8)
    sizes = (2, keys) if per_channel else (4, 4)
    gates = Gates(*map(torch.randn, (*sizes, value_width)), 1e-3, 2, per_channel)
    taps = torch.randn(2 * keys + values, 4, dtype=dtype) / 2
    # What a slot's last holder left must not count.
    stores = torch.randn(5, *taps.T.shape, dtype=dtype), torch.randn(5, 4, key_width, value_width)
    (ring, states), (ring32, states32) = stores, fp32(*stores)
    slots, positions = torch.tensor([3, 1, 4]), torch.cat([torch.arange(n) for n in lengths])
    calls = [Runs(boundaries_of(lengths), slots, positions)]
    calls += [Runs(torch.arange(4), slots, torch.tensor(lengths) + step) for step in range(5)]
    for runs in calls:
        projected = torch.randn(len(runs.positions), row, dtype=dtype)
        qkv = convolve.triton(projected, taps, ring, runs)
        check(qkv, convolve.reference(*fp32(projected, taps), ring32, runs))
        expected = recur.reference(*fp32(qkv, projected), gates, states32, runs)
        advance = recur_long if long and runs is calls[0] else recur.triton
        check(advance(qkv, projected, gates, states, runs), expected)
        check(states[slots].to(dtype if long else torch.float32), states32[slots])
