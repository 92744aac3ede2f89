"""Lets a small kernel start while the one before it still runs, and fetch the next one's weight.

A decoding step is hundreds of kernels of a few microseconds. Much of that is waiting: for the
launch, which CUDA's programmatic dependent launch hides, and for a weight's first bytes.
"""

from __future__ import annotations

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

MODE = [2, 2**24]


@cache
def _has(device: torch.device) -> bool:
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return hopper and hasattr(cuda, "gdc_wait")


def overlapping(x: torch.Tensor) -> dict[str, bool]:
    """The launch options of a kernel that calls `take_turn` before it touches a tensor."""
    return (
        {"OVERLAP": MODE[0], "launch_pdl": True} if _has(x.device) and MODE[0] else {"OVERLAP": 0}
    )


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, and wait until all earlier ones have ended."""
    if OVERLAP:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()
