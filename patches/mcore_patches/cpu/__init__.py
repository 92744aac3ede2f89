"""CPU mode: the options that let mcore's modules, schedules and optimizers run without a GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

import torch

from ..engine import Edits, Gate, Patch
from . import mcore_literals, torch_cuda


def _option(
    name: str,
    target: str,
    reason: str,
    install: Callable[[ModuleType, Edits], None],
    submodules: bool = False,
) -> Patch:
    always = Gate(">=0.12", lambda module: True)
    return Patch(name, "option", target, always, reason, install, submodules=submodules)


def prepare() -> list[Patch]:
    """Check that CPU mode can still work in this process, and return its patches."""
    if "megatron.core" in sys.modules and sys.modules.get("transformer_engine") is not None:
        raise RuntimeError(
            "megatron.core has already loaded Transformer Engine, which needs a GPU. "
            "Call cpu_mode() before importing megatron.core."
        )
    return [
        _option(
            "cpu_torch",
            torch.__name__,
            "CPU mode: torch.cuda's device, random state and streams stand for the CPU.",
            torch_cuda.install,
        ),
        _option(
            "cpu_mcore",
            "megatron.core",
            'CPU mode: inside mcore, the device "cuda" means the CPU.',
            mcore_literals.install,
            submodules=True,
        ),
    ]
