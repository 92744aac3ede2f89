"""How tensors travel through Ray."""

from __future__ import annotations

import ray.util
import torch


def send_tensors_as_arrays() -> None:
    """torch's own pickles are slower, and newer mcore makes them import it in the receiver."""
    ray.util.register_serializer(
        torch.Tensor, serializer=lambda x: x.numpy(), deserializer=lambda x: torch.tensor(x)
    )
