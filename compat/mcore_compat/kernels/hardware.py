"""What the kernels' tile sizes depend on."""

from __future__ import annotations

from typing import Any

import torch


def takes_large_tiles(x: torch.Tensor) -> bool:
    """Whether `x` is in half precision, on a GPU with Hopper's shared memory."""
    if not x.is_cuda or x.element_size() != 2:
        return False
    properties: Any = torch.cuda.get_device_properties(x.device)
    return properties.shared_memory_per_block_optin >= 227 * 1024
