"""What the choice of a kernel and of its tile sizes depends on.

The large tiles are tuned on Hopper. A B200 has as much shared memory, but Triton's pipelines hold
more operands there, so a few launches take less than on Hopper.
"""

from __future__ import annotations

from typing import Any

import torch


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def has_shared_memory(device: torch.device, kibibytes: int) -> bool:
    """Whether `device` is a GPU on which one program can have that much."""
    if device.type != "cuda":
        return False
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= kibibytes * 1024


def flash_serves(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether attention runs in `flash.py`, which holds a shared prompt once.

    It does wherever the large tiles fit: in half precision, on Hopper or a B200.
    """
    return dtype.itemsize == 2 and has_shared_memory(device, 227)


def takes_large_tiles(x: torch.Tensor) -> bool:
    return flash_serves(x.device, x.dtype)
