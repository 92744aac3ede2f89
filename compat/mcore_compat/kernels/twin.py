"""Pairs a Triton launcher with its PyTorch reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
R = TypeVar("R")


class Twin(Generic[P, R]):
    """Runs `triton` when the first argument is on a GPU, and `reference` otherwise."""

    def __init__(self, reference: Callable[P, R], triton: Callable[P, R]) -> None:
        self.reference = reference
        self.triton = triton
        self.__doc__ = reference.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        on_gpu = cast(torch.Tensor, args[0]).is_cuda
        return (self.triton if on_gpu else self.reference)(*args, **kwargs)
