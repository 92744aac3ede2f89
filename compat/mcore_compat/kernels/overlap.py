"""Lets a kernel start while the one before it still runs: CUDA's programmatic dependent launch.

A decoding step is hundreds of kernels of a few microseconds, so their start-up is much of it.
"""

from __future__ import annotations

import os
from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

MODE = [int(os.environ.get("PDL", 2))]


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
    if OVERLAP == 2:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()
    if OVERLAP == 1:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
