"""Keeps tensors in the host's memory while nothing needs them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

_PIECE = 2**26  # Pinned memory comes in powers of two, so a large block would waste much.


class Offloaded:
    """Moves whole storages, so views of them stay valid. `scratch` comes back as zeros."""

    def __init__(
        self, tensors: Iterable[torch.Tensor], scratch: Iterable[torch.Tensor] = ()
    ) -> None:
        kept, self._scratch = _storages(tensors), _storages(scratch)
        self._blocks = [(x.untyped_storage(), len(x)) for x in (*kept, *self._scratch)]
        self._kept = [
            (piece, torch.empty(len(piece), dtype=torch.uint8, pin_memory=piece.is_cuda))
            for block in kept
            for piece in block.split(_PIECE)
        ]
        self._move_out(changed=True)

    @contextmanager
    def present(self, *, changes: bool = True) -> Iterator[None]:
        for storage, size in self._blocks:
            storage.resize_(size)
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
        for storage, _ in self._blocks:
            storage.resize_(0)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    distinct = {storage_id(x): x for x in tensors}.values()
    return [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in distinct]
