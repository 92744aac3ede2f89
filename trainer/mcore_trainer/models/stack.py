"""What the ranks' cards and libraries have in common.

Ranks that exchange tensors must cut, pad and split them alike. So whatever shapes a pass follows
from the config, the batch and this record, and never from what one rank holds.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist

from mcore_compat import has_te
from mcore_compat.collectives import from_each
from mcore_compat.kernels.hardware import flash_serves


class Stack(NamedTuple):
    has_te: bool
    has_flash: bool
    """Whether attention runs in the kernel that holds a shared prompt once."""
    has_one_kind_of_card: bool
    """Otherwise, the same inputs may round differently from rank to rank."""

    @classmethod
    def common(cls, device: torch.device, dtype: torch.dtype, group: dist.ProcessGroup) -> Stack:
        """All ranks of the group must call it, and get the same."""
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        own = has_te(), flash_serves(device, dtype), card
        te, flash, cards = zip(*from_each(own, group), strict=True)
        return cls(all(te), all(flash), len(set(cards)) == 1)
