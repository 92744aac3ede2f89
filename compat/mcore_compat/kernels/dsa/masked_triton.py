"""Sparse attention where each head has keys of its own: flash attention under a mask.

Gathering would read such keys once per query, so whole tiles are computed and masked. Only one
chunk of queries has its mask at a time. A key row is MAIN columns, a power of two, and then REST.

With no mask, the same kernels do causal attention: `starts` and `ends` then bound each token's
sequence, and one launch takes the whole pack.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from ..hardware import takes_large_tiles
from .attention import selection_mask, selection_spans
from .spans import CHUNK_ELEMENTS
from .tiles_triton import block, dot, load_tile, store_tile

_LOG2_E = tl.constexpr(1.4426950408889634)
_MAX_ROWS = tl.constexpr(4096)
_VARYING = ["rows", "keys"]


@triton.jit
def _key_range(
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's first key, and the range of key tiles that the rows need."""
    starts = tl.load(starts_ptr + row, mask=real, other=2**30)
    ends = tl.where(real, row + 1, 0) if mask_ptr is None else tl.load(ends_ptr + row, real, 0)
    return starts, tl.min(starts) // STEP * STEP, tl.max(ends)


@triton.jit
def _chosen(
    mask_ptr: tl.tensor,
    mask_stride: tl.tensor,
    starts: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    key: tl.tensor,
) -> tl.tensor:
    if mask_ptr is None:
        chosen = (key[None, :] >= starts[:, None]) & (key[None, :] <= row[:, None])
    else:
        chosen = (
            tl.load(mask_ptr + row[:, None] * mask_stride + key[None, :], real[:, None], 0) != 0
        )
    return chosen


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
def _forward_kernel(
    query_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    mask_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE: tl.constexpr,
    MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    real, head = row < rows, row.to(tl.int64) * HEADS + tl.program_id(1)
    query_main, query_rest = _load_halves(query_ptr + head * WIDTH, real, WIDTH, MAIN, BLOCK_REST)
    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    out = tl.zeros([BLOCK_ROWS, BLOCK_VALUE], tl.float32)
    starts, low, high = _key_range(starts_ptr, ends_ptr, mask_ptr, row, real, BLOCK_KEYS)
    for start in range(low, high, BLOCK_KEYS):
        key = tl.multiple_of(start, BLOCK_KEYS) + tl.arange(0, BLOCK_KEYS)
        at = key.to(tl.int64) * HEADS + tl.program_id(1)
        key_main, key_rest = _load_halves(key_ptr + at * WIDTH, key < keys, WIDTH, MAIN, BLOCK_REST)
        logits = dot(query_main, tl.trans(key_main))
        if WIDTH > MAIN:
            logits = dot(query_rest, tl.trans(key_rest), logits)
        chosen = _chosen(mask_ptr, mask_stride, starts, row, real, key)
        logits = tl.where(chosen, logits * (scale * _LOG2_E), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, axis=1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        value = load_tile(value_ptr + at * VALUE, key < keys, VALUE, BLOCK_VALUE)
        out = dot(weights, value, out * decay[:, None])
        peak = new_peak
    total = tl.maximum(total, 1.0)  # Only a query with no keys has less.
    store_tile(out_ptr + head * VALUE, real, VALUE, out / total[:, None])
    tl.store(log_sum_ptr + head, peak + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=_VARYING)
def _query_grad_kernel(
    query_ptr: tl.tensor,
    out_grad_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_grad_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    mask_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE: tl.constexpr,
    MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """It also leaves each query's mean weight gradient, for the keys' kernel."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    real, head = row < rows, row.to(tl.int64) * HEADS + tl.program_id(1)
    query_main, query_rest = _load_halves(query_ptr + head * WIDTH, real, WIDTH, MAIN, BLOCK_REST)
    out_grad = load_tile(out_grad_ptr + head * VALUE, real, VALUE, BLOCK_VALUE)
    out = load_tile(out_ptr + head * VALUE, real, VALUE, BLOCK_VALUE)
    mean = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), axis=1)
    tl.store(mean_ptr + head, mean, mask=real)
    log_sum = tl.load(log_sum_ptr + head, mask=real, other=0.0)
    grad_main = tl.zeros([BLOCK_ROWS, MAIN], tl.float32)
    grad_rest = tl.zeros([BLOCK_ROWS, BLOCK_REST], tl.float32)
    starts, low, high = _key_range(starts_ptr, ends_ptr, mask_ptr, row, real, BLOCK_KEYS)
    for start in range(low, high, BLOCK_KEYS):
        key = tl.multiple_of(start, BLOCK_KEYS) + tl.arange(0, BLOCK_KEYS)
        at = key.to(tl.int64) * HEADS + tl.program_id(1)
        key_main, key_rest = _load_halves(key_ptr + at * WIDTH, key < keys, WIDTH, MAIN, BLOCK_REST)
        value = load_tile(value_ptr + at * VALUE, key < keys, VALUE, BLOCK_VALUE)
        logits = dot(query_main, tl.trans(key_main))
        if WIDTH > MAIN:
            logits = dot(query_rest, tl.trans(key_rest), logits)
        chosen = _chosen(mask_ptr, mask_stride, starts, row, real, key)
        weights = tl.where(chosen, tl.exp2(logits * (scale * _LOG2_E) - log_sum[:, None]), 0.0)
        logit_grad = weights * (dot(out_grad, tl.trans(value)) - mean[:, None])
        grad_main = dot(logit_grad, key_main, grad_main)
        if WIDTH > MAIN:
            grad_rest = dot(logit_grad, key_rest, grad_rest)
    store_tile(query_grad_ptr + head * WIDTH, real, WIDTH, grad_main * scale)
    store_tile(query_grad_ptr + head * WIDTH + MAIN, real, WIDTH - MAIN, grad_rest * scale)


@triton.jit
def _put_tile(
    rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor, ADD: tl.constexpr
) -> None:
    if ADD:
        tile += load_tile(rows, real, WIDTH, tile.shape[1])
    store_tile(rows, real, WIDTH, tile)


@triton.jit(do_not_specialize=_VARYING)
def _key_grad_kernel(
    query_ptr: tl.tensor,
    out_grad_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    key_grad_ptr: tl.tensor,
    value_grad_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    mask_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE: tl.constexpr,
    MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """What this chunk of queries gives to a tile of keys and values."""
    first = tl.program_id(0) * BLOCK_KEYS
    key = first + tl.arange(0, BLOCK_KEYS)
    known, at = key < keys, key.to(tl.int64) * HEADS + tl.program_id(1)
    MASKED: tl.constexpr = mask_ptr is not None
    if MASKED:
        every = tl.arange(0, _MAX_ROWS)
        reaches = tl.load(starts_ptr + every, mask=every < rows, other=2**30) < first + BLOCK_KEYS
        reaches &= tl.load(ends_ptr + every, mask=every < rows, other=0) > first
        low, high = tl.min(tl.where(reaches, every, rows)), tl.max(tl.where(reaches, every + 1, 0))
    else:
        ends = tl.load(ends_ptr + key, mask=known, other=0)
        low, high = first, tl.max(ends)
    if low >= high:
        return
    key_main, key_rest = _load_halves(key_ptr + at * WIDTH, known, WIDTH, MAIN, BLOCK_REST)
    value = load_tile(value_ptr + at * VALUE, known, VALUE, BLOCK_VALUE)
    grad_main = tl.zeros([BLOCK_KEYS, MAIN], tl.float32)
    grad_rest = tl.zeros([BLOCK_KEYS, BLOCK_REST], tl.float32)
    value_grad = tl.zeros([BLOCK_KEYS, BLOCK_VALUE], tl.float32)
    for start in range(low, high, BLOCK_ROWS):
        row = start + tl.arange(0, BLOCK_ROWS)
        real, head = row < high, row.to(tl.int64) * HEADS + tl.program_id(1)
        main, rest = _load_halves(query_ptr + head * WIDTH, real, WIDTH, MAIN, BLOCK_REST)
        out_grad = load_tile(out_grad_ptr + head * VALUE, real, VALUE, BLOCK_VALUE)
        log_sum = tl.load(log_sum_ptr + head, mask=real, other=0.0)
        mean = tl.load(mean_ptr + head, mask=real, other=0.0)
        logits = dot(key_main, tl.trans(main))
        if WIDTH > MAIN:
            logits = dot(key_rest, tl.trans(rest), logits)
        if MASKED:
            chosen = (
                tl.load(mask_ptr + row[None, :] * mask_stride + key[:, None], real[None, :], 0) != 0
            )
        else:
            chosen = (row[None, :] >= key[:, None]) & (row[None, :] < ends[:, None])
        weights = tl.where(chosen, tl.exp2(logits * (scale * _LOG2_E) - log_sum[None, :]), 0.0)
        value_grad = dot(weights, out_grad, value_grad)
        logit_grad = weights * (dot(value, tl.trans(out_grad)) - mean[None, :])
        grad_main = dot(logit_grad, main, grad_main)
        if WIDTH > MAIN:
            grad_rest = dot(logit_grad, rest, grad_rest)
    _put_tile(key_grad_ptr + at * WIDTH, known, WIDTH, grad_main * scale, MASKED)
    _put_tile(key_grad_ptr + at * WIDTH + MAIN, known, WIDTH - MAIN, grad_rest * scale, MASKED)
    _put_tile(value_grad_ptr + at * VALUE, known, VALUE, value_grad, MASKED)


# Rows, keys, warps and stages, by the bytes of a key and its value.
_TILES = {
    640: {"out": (128, 64, 8, 3), "query": (128, 64, 8, 3), "key": (32, 128, 8, 3)},
    1024: {"out": (128, 32, 8, 3), "query": (128, 32, 8, 2), "key": (64, 64, 8, 2)},
}
_SMALL_TILES = (16, 32, 4, 1)
_KEY_ALIGNMENT = 128  # The mask covers whole tiles.


def _options(kernel: str, key: torch.Tensor, value: torch.Tensor) -> dict[str, int]:
    (_, heads, width), value_width = key.shape, value.shape[-1]
    main = block(width // 2 + 1)
    size = (
        (main + block(width - main) * (width > main) + block(value_width)) * 2
        if takes_large_tiles(key)
        else torch.inf
    )
    tiles = next((x[kernel] for limit, x in _TILES.items() if size <= limit), _SMALL_TILES)
    return {
        **{"HEADS": heads, "WIDTH": width, "VALUE": value_width, "MAIN": main},
        **{"BLOCK_REST": block(max(1, width - main)), "BLOCK_VALUE": block(value_width)},
        **dict(zip(("BLOCK_ROWS", "BLOCK_KEYS", "num_warps", "num_stages"), tiles, strict=True)),
    }


def _chunks(
    key: torch.Tensor, value: torch.Tensor, selection: torch.Tensor, scale: float
) -> Iterator[tuple[slice, int, tuple[Any, ...]]]:
    """Each run of queries, its length, and the arguments that all three kernels end with."""
    keys = len(key)
    if selection.dim() == 1:
        tokens = torch.arange(keys, device=key.device, dtype=selection.dtype)
        following = torch.searchsorted(selection, tokens, right=True)
        bounds = selection[following - 1], selection[following]
        yield slice(None), keys, (*bounds, None, key, value, scale, keys, keys, 0)
        return
    window = slice(0, keys + -keys % _KEY_ALIGNMENT)
    rows = max(1, min(_MAX_ROWS.value, CHUNK_ELEMENTS[key.device.type] // keys // 128 * 128))
    for start in range(0, len(selection), rows):
        run = slice(start, start + rows)
        mask = selection_mask(selection[run], window).view(torch.int8)
        spans = selection_spans(selection[run], keys)
        yield run, len(mask), (*spans, mask, key, value, scale, len(mask), keys, mask.stride(0))


class MaskedAttention(torch.autograd.Function):
    """`selection` has each query's keys. For causal attention, it is a pack's int32 boundaries."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        selection: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        out = query.new_empty(*query.shape[:2], value.shape[-1])
        log_sum = query.new_empty(query.shape[:2], dtype=torch.float32)
        options = _options("out", key, value)
        for run, rows, shared in _chunks(key, value, selection, scale):
            _forward_kernel[triton.cdiv(rows, options["BLOCK_ROWS"]), key.shape[1]](
                query[run], out[run], log_sum[run], *shared, **options
            )
        ctx.save_for_backward(query, key, value, out, log_sum, selection)
        ctx.scale = scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, out, log_sum, selection = ctx.saved_tensors
        query_grad, mean = torch.empty_like(query), torch.empty_like(log_sum)
        summed = partial(torch.zeros_like, dtype=torch.float32)
        grads = [(summed if selection.dim() == 2 else torch.empty_like)(x) for x in (key, value)]
        for_queries, for_keys = _options("query", key, value), _options("key", key, value)
        for run, rows, shared in _chunks(key, value, selection, ctx.scale):
            by_row = query[run], out_grad[run].contiguous(), log_sum[run], mean[run]
            _query_grad_kernel[triton.cdiv(rows, for_queries["BLOCK_ROWS"]), key.shape[1]](
                *by_row, out[run], query_grad[run], *shared, **for_queries
            )
            _key_grad_kernel[triton.cdiv(len(key), for_keys["BLOCK_KEYS"]), key.shape[1]](
                *by_row, *grads, *shared, **for_keys
            )
        return query_grad, *(x.to(key.dtype) for x in grads), None, None
