"""Times a forward and backward pass on the GPU."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch

import mcore_patches

PACKS = {
    "long": [8192, 4096, 2560, 1536],
    "RL": [389, 1210, 677, 2048, 143, 905, 1533, 1287] * 2,
    "long-tailed": [211, 530, 7001, 95, 1403, 388, 3050, 760, 2290, 650],
    "short": [384] * 42,
}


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
    """Warm median milliseconds, and peak GiB of everything on the card.

    Steps run back to back, as a model's layers do, so the host's time counts where it is the limit.
    """
    step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    marks, end = [torch.cuda.Event(enable_timing=True)], time.perf_counter() + seconds
    marks[0].record()
    while len(marks) < 4 or (time.perf_counter() < end and len(marks) < 50):
        step()
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    torch.cuda.synchronize()
    times = [before.elapsed_time(after) for before, after in pairwise(marks)]
    return statistics.median(times), torch.cuda.max_memory_allocated() / 2**30


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).requires_grad_()


def difference(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative L2 distance of a pair."""
    pairs = zip(actual, expected, strict=True)
    return float(
        torch.stack([a.view_as(b).to(b.device).dist(b) / b.norm() for a, b in pairs]).max()
    )
