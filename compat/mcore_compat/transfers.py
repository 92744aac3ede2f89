"""Copies to the device that do not wait for it."""

from __future__ import annotations

import torch


def sent(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """`x.to(device)`. From pageable memory, even a non-blocking copy waits for earlier work."""
    if not x.is_cpu or torch.device(device).type != "cuda":
        return x.to(device)
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)
