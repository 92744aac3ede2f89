"""Flash attention for what PyTorch's kernels lack: shared prefixes, narrow values, and masks.

A key row is MAIN columns, a power of two, and then REST. A tile's rows are the query heads of one
key, token after token. Nothing is summed by atomics, so gradients repeat exactly.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .hardware import is_hopper, takes_large_tiles
from .tiles import LOG2_E, block, dot, load_tile, store_tile

MAX_MASK_ROWS = tl.constexpr(4096)
_VARYING = ["tiles", "rows", "keys"]


class Segments(NamedTuple):
    """Runs of tokens, each of which sees a prefix and then, causally, itself.

    `table` is `[segments, 5]` in int32: a run's start and stop, its prefix's, and the stop of the
    last run that has it as a prefix, or else its own. Those runs follow it without a gap.
    """

    table: torch.Tensor
    longest: int

    @classmethod
    def apart(cls, boundaries: torch.Tensor, longest: int) -> Segments:
        starts, stops = boundaries[:-1], boundaries[1:]
        return cls(torch.stack([starts, stops, starts, starts, stops], dim=1).int(), longest)


class Mask(NamedTuple):
    """For each query token: the span of its keys, and an int8 row that covers whole tiles."""

    starts: torch.Tensor
    ends: torch.Tensor
    chosen: torch.Tensor


@triton.jit
def _locate(
    table_ptr: tl.tensor, tiles: tl.tensor, count: tl.tensor, GROUPS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's tile and key head, and its row of the table. Without one, all `count`."""
    tile, rest = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    start, stop, prefix, prefix_stop, reach = 0, count, 0, 0, count
    if table_ptr is not None:
        row = table_ptr + rest // GROUPS * 5
        start, stop, reach = tl.load(row), tl.load(row + 1), tl.load(row + 4)
        prefix, prefix_stop = tl.load(row + 2), tl.load(row + 3)
    return tile, rest % GROUPS, start, stop, prefix, prefix_stop - prefix, reach


@triton.jit
def _heads(
    row: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tensor:
    return ((row // QUERIES).to(tl.int64) * GROUPS + group) * QUERIES + row % QUERIES


@triton.jit
def _key_range(
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    last: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The places of the keys that some rows need. Without a mask, they end with place `last`."""
    low, high = 0, last + 1
    if starts_ptr is not None:
        # Never empty: around a loop that may not run, ptxas waits after every matrix instruction.
        high = tl.maximum(tl.max(tl.load(ends_ptr + row, real, 0)), 1)
        low = tl.minimum(tl.min(tl.load(starts_ptr + row, real, 2**30)), high - 1) // STEP * STEP
        tl.assume(low < high)
    return low, high


@triton.jit
def _load_halves(
    rows: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    main = load_tile(rows, real, WIDTH, MAIN)
    return main, load_tile(rows + MAIN, real, WIDTH - MAIN, BLOCK_REST)


@triton.jit(do_not_specialize=_VARYING)
def _query_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    out_grad_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    query_grad_ptr: tl.tensor,
    table_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    mask_stride: tl.tensor,
    scale: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A tile's output or, given that one's gradient, its queries' and its mean weight gradients.

    Tiles count from a segment's end, so the slow ones start first and the partial one is cheap.
    """
    FORWARD: tl.constexpr = out_grad_ptr is None
    tile, group, start, stop, prefix, ahead, _ = _locate(table_ptr, tiles, rows, GROUPS)
    end = stop * QUERIES - tile * BLOCK_ROWS
    if end <= start * QUERIES:
        return
    row = end - BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    real, head = row >= start * QUERIES, _heads(row, group, GROUPS, QUERIES)
    query_main, query_rest = _load_halves(query_ptr + head * WIDTH, real, WIDTH, MAIN, BLOCK_REST)
    if FORWARD:
        peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
        total = tl.zeros([BLOCK_ROWS], tl.float32)
        out = tl.zeros([BLOCK_ROWS, BLOCK_VALUE], tl.float32)
    else:
        out_grad = load_tile(out_grad_ptr + head * VALUE, real, VALUE, BLOCK_VALUE)
        out = load_tile(out_ptr + head * VALUE, real, VALUE, BLOCK_VALUE)
        mean = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), axis=1)
        tl.store(mean_ptr + head, mean, mask=real)
        log_sum = tl.load(log_sum_ptr + head, mask=real, other=0.0)
        grad_main = tl.zeros([BLOCK_ROWS, MAIN], tl.float32)
        grad_rest = tl.zeros([BLOCK_ROWS, BLOCK_REST], tl.float32)
    shift = start - ahead  # From a place after the prefix to its token.
    last, seen_by_all = (end - 1) // QUERIES - shift, (end - BLOCK_ROWS) // QUERIES - shift
    low, high = _key_range(starts_ptr, ends_ptr, row, real, last, BLOCK_KEYS)
    for first in range(low, high, BLOCK_KEYS):
        place = tl.multiple_of(first, BLOCK_KEYS) + tl.arange(0, BLOCK_KEYS)
        at = (place + tl.where(place < ahead, prefix, shift)).to(tl.int64) * GROUPS + group
        known = place < high
        key_main, key_rest = _load_halves(key_ptr + at * WIDTH, known, WIDTH, MAIN, BLOCK_REST)
        value = load_tile(value_ptr + at * VALUE_STRIDE, known, VALUE, BLOCK_VALUE)
        logits = dot(query_main, tl.trans(key_main))
        if WIDTH > MAIN:
            logits = dot(query_rest, tl.trans(key_rest), logits)
        logits *= scale * LOG2_E
        if mask_ptr is not None:
            chosen = tl.load(mask_ptr + row[:, None] * mask_stride + place, real[:, None], 0)
            logits = tl.where(chosen != 0, logits, float("-inf"))
        elif first + BLOCK_KEYS > seen_by_all:
            logits = tl.where(place <= (row // QUERIES - shift)[:, None], logits, float("-inf"))
        if FORWARD:
            new_peak = tl.maximum(peak, tl.max(logits, axis=1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, axis=1)
            out = dot(weights, value, out * decay[:, None])
            peak = new_peak
        else:
            logit_grad = dot(out_grad, tl.trans(value)) - mean[:, None]
            logit_grad *= tl.exp2(logits - log_sum[:, None])
            grad_main = dot(logit_grad, key_main, grad_main)
            if WIDTH > MAIN:
                grad_rest = dot(logit_grad, key_rest, grad_rest)
    if FORWARD:
        total = tl.maximum(total, 1.0)  # Only a query with no keys has less.
        store_tile(out_ptr + head * VALUE, real, VALUE, out / total[:, None])
        tl.store(log_sum_ptr + head, peak + tl.log2(total), mask=real)
    else:
        store_tile(query_grad_ptr + head * WIDTH, real, WIDTH, grad_main * scale)
        if WIDTH > MAIN:
            store_tile(query_grad_ptr + head * WIDTH + MAIN, real, WIDTH - MAIN, grad_rest * scale)


@triton.jit
def _put_tile(
    rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor, ADD: tl.constexpr
) -> None:
    if ADD:
        tile += load_tile(rows, real, WIDTH, tile.shape[1])
    store_tile(rows, real, WIDTH, tile)


@triton.jit(do_not_specialize=_VARYING)
def _key_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    out_grad_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    key_grad_ptr: tl.tensor,
    value_grad_ptr: tl.tensor,
    table_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    mask_stride: tl.tensor,
    scale: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """The gradients of a tile of keys and values. Under a mask, they are added to earlier ones."""
    MASKED: tl.constexpr = mask_ptr is not None
    tile, group, start, stop, _, _, reach = _locate(table_ptr, tiles, keys, GROUPS)
    first = start + tile * BLOCK_KEYS
    low, high = first * QUERIES, reach * QUERIES
    if MASKED:
        every = tl.arange(0, MAX_MASK_ROWS)
        reaches = tl.load(starts_ptr + every, mask=every < rows, other=2**30) < first + BLOCK_KEYS
        reaches &= tl.load(ends_ptr + every, mask=every < rows, other=0) > first
        low, high = tl.min(tl.where(reaches, every, rows)), tl.max(tl.where(reaches, every + 1, 0))
    if first >= stop or low >= high:
        return
    key = first + tl.arange(0, BLOCK_KEYS)
    known, at = key < stop, key.to(tl.int64) * GROUPS + group
    key_main, key_rest = _load_halves(key_ptr + at * WIDTH, known, WIDTH, MAIN, BLOCK_REST)
    value = load_tile(value_ptr + at * VALUE_STRIDE, known, VALUE, BLOCK_VALUE)
    grad_main = tl.zeros([BLOCK_KEYS, MAIN], tl.float32)
    grad_rest = tl.zeros([BLOCK_KEYS, BLOCK_REST], tl.float32)
    value_grad = tl.zeros([BLOCK_KEYS, BLOCK_VALUE], tl.float32)
    for top in range(low, high, BLOCK_ROWS):
        row = top + tl.arange(0, BLOCK_ROWS)
        real, head = row < high, _heads(row, group, GROUPS, QUERIES)
        main, rest = _load_halves(query_ptr + head * WIDTH, real, WIDTH, MAIN, BLOCK_REST)
        out_grad = load_tile(out_grad_ptr + head * VALUE, real, VALUE, BLOCK_VALUE)
        log_sum = tl.load(log_sum_ptr + head, mask=real, other=0.0)
        mean = tl.load(mean_ptr + head, mask=real, other=0.0)
        logits = dot(key_main, tl.trans(main))
        if WIDTH > MAIN:
            logits = dot(key_rest, tl.trans(rest), logits)
        if not MASKED:  # This early, it would keep a mask from being fetched ahead.
            weight_grad = dot(value, tl.trans(out_grad))
        weights = tl.exp2(logits * (scale * LOG2_E) - log_sum[None, :])
        if MASKED:
            chosen = tl.load(mask_ptr + row * mask_stride + key[:, None], real[None, :], 0) != 0
        else:
            chosen = row >= key[:, None] * QUERIES
        weights = tl.where(chosen, weights, 0.0)
        value_grad = dot(weights, out_grad, value_grad)
        if MASKED:
            weight_grad = dot(value, tl.trans(out_grad))
        logit_grad = weights * (weight_grad - mean[None, :])
        grad_main = dot(logit_grad, main, grad_main)
        if WIDTH > MAIN:
            grad_rest = dot(logit_grad, rest, grad_rest)
    _put_tile(key_grad_ptr + at * WIDTH, known, WIDTH, grad_main * scale, MASKED)
    if WIDTH > MAIN:
        _put_tile(key_grad_ptr + at * WIDTH + MAIN, known, WIDTH - MAIN, grad_rest * scale, MASKED)
    _put_tile(value_grad_ptr + at * VALUE, known, VALUE, value_grad, MASKED)


# Rows, keys, warps and stages, by the bytes of a key and its value.
_TILES = {
    640: {"out": (128, 64, 8, 3), "query": (128, 64, 8, 3), "key": (32, 128, 8, 3)},
    1024: {"out": (128, 32, 8, 3), "query": (128, 32, 8, 2), "key": (64, 64, 8, 2)},
}
_SEGMENT_TILES = {  # Segments are often short, so smaller tiles waste less.
    512: {"out": (64, 32, 4, 3), "query": (64, 32, 4, 3), "key": (64, 64, 4, 2)},
    640: _TILES[640] | {"key": (32, 64, 4, 3)},
    1024: _TILES[1024],
}
# In place of those that overflow a B200's shared memory, with or without a mask.
_BLACKWELL_TILES = {(640, "query"): (128, 64, 8, 2), (1024, "key"): (32, 64, 8, 3)}
_SMALL_TILES = (16, 32, 4, 1)
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Query, key and value as `[tokens, heads, width]`. Only the value's heads may lie apart."""


def _tiles(kind: str, key: torch.Tensor, size: int, masked: bool) -> tuple[int, int, int, int]:
    table = _TILES if masked else _SEGMENT_TILES
    limit = min((x for x in table if size <= x), default=None)
    if limit is None or not takes_large_tiles(key):
        return _SMALL_TILES
    tuned = table[limit][kind]
    return tuned if is_hopper(key.device) else _BLACKWELL_TILES.get((limit, kind), tuned)


def _launch(
    kind: str, inputs: Inputs, tensors: tuple[Any, ...], sees: Segments | Mask, scale: float
) -> None:
    query, key, value = inputs
    (keys, groups, width), queries = key.shape, query.shape[1] // key.shape[1]
    main, block_value = block(width // 2 + 1), block(value.shape[-1])
    size = 2 * (main + block(width - main) * (width > main) + block_value)
    block_rows, block_keys, warps, stages = _tiles(kind, key, size, isinstance(sees, Mask))
    layout: tuple[Any, ...]
    if isinstance(sees, Mask):
        layout, count = (None, *sees, sees.chosen.stride(0)), 1
        longest = keys if kind == "key" else len(query)
    else:
        layout, count, longest = (sees.table, None, None, None, 0), len(sees.table), sees.longest
    tiles = -(-longest // block_keys if kind == "key" else -longest * queries // block_rows)
    (_key_kernel if kind == "key" else _query_kernel)[(tiles * groups * count,)](
        *(*inputs, *tensors, *layout, scale, tiles, len(query), keys, groups, queries, width),
        *(value.shape[-1], value.stride(int(groups > 1)), main, block(width - main), block_value),
        *(block_rows, block_keys),
        num_warps=warps,
        num_stages=stages,
    )


def outputs_for(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """Room for the output, and for log2 of each head's softmax denominator."""
    query, _, value = inputs
    shape = query.shape[:2]
    return query.new_empty(*shape, value.shape[-1]), query.new_empty(shape, dtype=torch.float32)


def forward(
    inputs: Inputs, out: torch.Tensor, log_sum: torch.Tensor, sees: Segments | Mask, scale: float
) -> None:
    _launch("out", inputs, (out, log_sum, None, None, None), sees, scale)


def backward(
    inputs: Inputs,
    out: torch.Tensor,
    log_sum: torch.Tensor,
    out_grad: torch.Tensor,
    grads: Inputs,
    sees: Segments | Mask,
    scale: float,
) -> None:
    shared = log_sum, out_grad.contiguous(), torch.empty_like(log_sum)
    _launch("query", inputs, (out, *shared, grads[0]), sees, scale)
    _launch("key", inputs, (*shared, *grads[1:]), sees, scale)


class CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        segments: Segments,
        scale: float,
    ) -> torch.Tensor:
        even = value.stride() == (value.shape[1] * value.stride(1), value.stride(1), 1)
        inputs = query.contiguous(), key.contiguous(), value if even else value.contiguous()
        out, log_sum = outputs_for(inputs)
        ctx.rest = segments, scale
        forward(inputs, out, log_sum, *ctx.rest)
        ctx.save_for_backward(*inputs, out, log_sum)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, out, log_sum = ctx.saved_tensors
        grads = torch.empty_like(query), torch.empty_like(key), value.new_empty(value.shape)
        backward((query, key, value), out, log_sum, out_grad, grads, *ctx.rest)
        return *grads, None, None
