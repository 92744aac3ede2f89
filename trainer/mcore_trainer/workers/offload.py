"""Keeps tensors in the host's memory while nothing needs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


class Offloaded:
    """Moves whole storages, so views of them stay valid. `scratch` comes back as zeros."""

    def __init__(
        self, tensors: Iterable[torch.Tensor], scratch: Iterable[torch.Tensor] = ()
    ) -> None:
        self._kept = [
            (x, torch.empty(len(x), dtype=torch.uint8, pin_memory=x.is_cuda))
            for x in _storages(tensors)
        ]
        self._scratch = _storages(scratch)
        self._move_out(changed=True)

    @contextmanager
    def present(self, *, changes: bool = True) -> Iterator[None]:
        for block in (*self._scratch, *(block for block, _ in self._kept)):
            block.untyped_storage().resize_(len(block))
        for block, copy in self._kept:
            block.copy_(copy, non_blocking=True)
        for block in self._scratch:
            block.zero_()
        try:
            yield
        finally:
            self._move_out(changes)

    def _move_out(self, changed: bool) -> None:
        for block, copy in self._kept if changed else ():
            copy.copy_(block, non_blocking=True)  # The stream keeps these in order.
        for block in (*self._scratch, *(block for block, _ in self._kept)):
            block.untyped_storage().resize_(0)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    distinct = {storage_id(x): x for x in tensors}.values()
    return [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in distinct]
