"""The indexer's scores, summed over heads before they leave the chip."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..tiles import block, dot, load_tile
from .selection import Index
from .spans import Spans

_KEYS_PER_PROGRAM = 1024
_COLUMNS = 128  # Queries times heads, in one product.


@triton.jit(do_not_specialize=["rows", "first", "width", "slots_stride"])
def _scores_kernel(
    query_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    key_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    slots_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
    SHARE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A few queries, over one share of the window. With slots, a single query."""
    top = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    row = top + tl.arange(0, BLOCK_ROWS)
    starts = tl.load(starts_ptr + row, mask=row < rows, other=first + width).to(tl.int32)
    ends = tl.load(ends_ptr + row, mask=row < rows, other=0).to(tl.int32)
    share = first + tl.program_id(1) * SHARE
    low, high = tl.maximum(tl.min(starts), share), tl.minimum(tl.max(ends), share + SHARE)
    if low >= high:
        return
    pair = tl.arange(0, BLOCK_ROWS * BLOCK_HEADS)
    real = (top + pair // BLOCK_HEADS < rows) & (pair % BLOCK_HEADS < HEADS)
    head = (top + pair // BLOCK_HEADS) * HEADS + pair % BLOCK_HEADS
    query = load_tile(query_ptr + head * WIDTH, real, WIDTH, BLOCK_WIDTH)
    weights = tl.load(weights_ptr + head, mask=real, other=0.0).to(tl.float32)
    for start in range(low, high, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        slot = key
        if slots_ptr is not None:
            slot = tl.load(slots_ptr + top * slots_stride + key, mask=key < high, other=0)
        keys = load_tile(key_ptr + slot.to(tl.int64) * WIDTH, key < high, WIDTH, BLOCK_WIDTH)
        products = dot(keys, tl.trans(query))
        if RELU:
            products = tl.maximum(products, 0.0)
        terms = tl.reshape(products * weights[None, :], BLOCK_KEYS, BLOCK_ROWS, BLOCK_HEADS)
        seen = (key[:, None] >= starts[None, :]) & (key[:, None] < tl.minimum(ends, high)[None, :])
        out = out_ptr + row[None, :] * width + (key[:, None] - first)
        tl.store(out, tl.sum(terms, axis=2), mask=seen)


def launch(index: Index, spans: Spans, window: slice, slots: torch.Tensor | None) -> torch.Tensor:
    rows, heads, key_width = index.query.shape
    width = window.stop - window.start
    out = index.key.new_full((rows, width), -torch.inf, dtype=torch.float32)
    half = index.key.element_size() == 2
    block_rows = max(1, _COLUMNS // block(heads)) if half and slots is None else 1
    _scores_kernel[triton.cdiv(rows, block_rows), triton.cdiv(width, _KEYS_PER_PROGRAM)](
        *(x.contiguous() for x in index[:3]),
        *(slots, *spans, out, rows, window.start, width, 0 if slots is None else slots.stride(0)),
        *(heads, key_width, index.relu, _KEYS_PER_PROGRAM),
        *(block_rows, block(heads), block(key_width), 64),
        num_warps=4,
        num_stages=3 if half else 1,
    )
    return out
