"""Times a forward and backward pass on the GPU."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

import mcore_patches


@contextmanager
def skipping(patches: str) -> Iterator[None]:
    os.environ["MCORE_PATCHES_SKIP"] = patches
    try:
        mcore_patches.undo()
        mcore_patches.apply()
        yield
    finally:
        del os.environ["MCORE_PATCHES_SKIP"]
        mcore_patches.undo()
        mcore_patches.apply()


def measure(step: Callable[[], object], seconds: float = 0.5) -> tuple[float, float]:
    """Warm median milliseconds, and peak GiB of everything on the card."""
    step()
    torch.cuda.reset_peak_memory_stats()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, torch.cuda.max_memory_allocated() / 2**30


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).requires_grad_()


def difference(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative L2 distance of a pair."""
    pairs = zip(actual, expected, strict=True)
    return float(
        torch.stack([a.view_as(b).to(b.device).dist(b) / b.norm() for a, b in pairs]).max()
    )
