"""How tensors travel through Ray."""

from __future__ import annotations

import numpy as np
import ray.util
import torch


def _from_array(array: np.ndarray) -> torch.Tensor:
    """Ray pickles this with every message: a lambda would take milliseconds, a name takes none."""
    return torch.tensor(array)


def send_tensors_as_arrays() -> None:
    """torch's own pickles are slower, and newer mcore makes them import it in the receiver."""
    ray.util.register_serializer(
        torch.Tensor, serializer=torch.Tensor.numpy, deserializer=_from_array
    )
