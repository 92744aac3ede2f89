"""Stands in for a GPU, so that launchers choose its tiles and Triton compiles them. Nothing runs.

It changes torch and Triton for good, and needs Triton's interpreter off: use a process of its own.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget


class Card(NamedTuple):
    major: int
    minor: int
    shared_memory_per_block_optin: int
    tensor_memory_columns: int = 0


CARDS = {
    "A100": Card(8, 0, 163 * 1024),
    "L40S": Card(8, 9, 99 * 1024),
    "H100": Card(9, 0, 227 * 1024),
    "B200": Card(10, 0, 227 * 1024, 512),
}


class _AsIfOnGpu(TorchFunctionMode):
    """New tensors have no data, and say that they are on the GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.is_cuda.__get__:
            return True
        if func == torch.Tensor.device.__get__:
            return torch.device("cuda", 0)
        kwargs = kwargs or {}
        return func(*args, **kwargs | {"device": "meta"} if "device" in kwargs else kwargs)


def pretend(card, on_launch):
    """From now on, a launch calls `on_launch(kernel, build)` in place of running.

    `build()` compiles the kernel for that launch, and returns the result.
    """
    target = GPUTarget("cuda", 10 * card.major + card.minor, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: card[:2]
    run = triton.JITFunction.run

    def warm_up(kernel, *args, warmup, **options):
        on_launch(kernel, lambda: run(kernel, *args, warmup=True, **options))

    triton.JITFunction.run = warm_up
    torch.set_default_device("meta")
    _AsIfOnGpu().__enter__()
