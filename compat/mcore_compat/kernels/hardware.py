"""What the choice of a kernel and of its tile sizes depends on."""

from __future__ import annotations

from typing import Any

import torch


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def flash_serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether attention runs in `flash.py`, which holds a shared prompt once.

    It needs half precision and the shared memory of Hopper or of a B200, so `is_hopper` is no test.
    """
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= 227 * 1024


def takes_large_tiles(x: torch.Tensor) -> bool:
    """Whether `x` is in half precision, on a GPU with Hopper's shared memory."""
    return flash_serves(x.device, x.dtype)
