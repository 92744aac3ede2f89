"""Lets a short kernel start while the one before it still runs (programmatic dependent launch).

Until it has waited, a chained kernel may write nothing, and read only what no recent kernel wrote.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from .hardware import takes_large_tiles

MOST_ROWS = 32  # With more, kernels that wait take room from those that work.


def chains(x: torch.Tensor) -> bool:
    return len(x) <= MOST_ROWS and takes_large_tiles(x)


def chained(x: torch.Tensor) -> dict[str, bool]:
    """Arguments for the launch of a kernel on `x`."""
    return {"CHAINED": True, "launch_pdl": True} if chains(x) else {"CHAINED": False}


@triton.jit
def start_next(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_last(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def link(CHAINED: tl.constexpr) -> None:
    """For a kernel with nothing to do beforehand."""
    start_next(CHAINED)
    wait_for_last(CHAINED)
