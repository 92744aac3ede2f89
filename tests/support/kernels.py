"""How a kernel is held against its fp32 reference."""

import torch
from torch.testing import assert_close

from mcore_patches.check.outcome import relative_error


def check(actual, expected):
    if actual.dtype == torch.bfloat16:
        assert relative_error(actual, expected) < 0.01
    else:
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def fp32(*tensors):
    return [x if x is None else x.float().clone() for x in tensors]
