"""The indexer's Hadamard rotation insists on bf16 and on the package fast_hadamard_transform."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions

from ...engine import Edits, Gate, Patch
from ..source import DSA, upstream


@cache
def _signs(width: int, dtype: Any, device: Any) -> Any:
    """Sylvester's matrix. The package pads other widths to a power of two, which cuts it so."""
    import torch

    rows = [[(-1) ** (i & j).bit_count() for j in range(width)] for i in range(width)]
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype, device=device)


def _rotate(module: ModuleType, stock: Callable[..., Any], x: Any) -> Any:
    import torch

    if module.hadamard_transform is not None and x.is_cuda and x.dtype == torch.bfloat16:
        return stock(x)
    width = x.shape[-1]
    signs = _signs(width, x.dtype, x.device)
    return torch.addmm(signs[0], x.reshape(-1, width), signs, beta=0, alpha=width**-0.5).view_as(x)


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, "rotate_activation", partial(_rotate, module))


PATCHES = (
    Patch(
        name="dsa_hadamard",
        kind="fix",
        target=DSA,
        gate=Gate(
            ">=0.16", lambda module: mentions(module.rotate_activation, "hadamard_transform")
        ),
        reason="The indexer runs only in bf16, and only with fast_hadamard_transform.",
        install=_install,
        upstream=upstream("0.18.2", DSA),
        layer="DSAIndexer",
    ),
)
