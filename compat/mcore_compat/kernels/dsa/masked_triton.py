"""Sparse attention where each head has keys of its own: flash attention under a mask.

Gathering would read such keys once per query, so whole tiles are computed and masked. Only one
chunk of queries has its mask at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .. import flash
from .attention import selection_mask, selection_spans
from .spans import CHUNK_ELEMENTS

_TILE = 128


def _chunks(selection: torch.Tensor, keys: int) -> Iterator[tuple[slice, flash.Mask]]:
    window = slice(0, keys + -keys % _TILE)
    fitting = CHUNK_ELEMENTS[selection.device.type] // keys // _TILE * _TILE
    rows = max(1, min(flash.MAX_MASK_ROWS.value, fitting))
    for start in range(0, len(selection), rows):
        run = slice(start, start + rows)
        chosen = selection_mask(selection[run], window).view(torch.int8)
        yield run, flash.Mask(*selection_spans(selection[run], keys), chosen)


class MaskedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        selection: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        out, log_sum = flash.outputs_for((query, key, value))
        for run, mask in _chunks(selection, len(key)):
            flash.forward((query[run], key, value), out[run], log_sum[run], mask, scale)
        ctx.save_for_backward(query, key, value, out, log_sum, selection)
        ctx.scale = scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, out, log_sum, selection = ctx.saved_tensors
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
        for run, mask in _chunks(selection, len(key)):
            by_row, grads = (
                (out[run], log_sum[run], out_grad[run]),
                (of_query[run], of_key, of_value),
            )
            flash.backward((query[run], key, value), *by_row, grads, mask, ctx.scale)
        return of_query, of_key.to(key.dtype), of_value.to(key.dtype), None, None
