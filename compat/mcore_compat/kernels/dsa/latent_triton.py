"""Sparse attention on one latent key head. Each query gathers its keys, for all its heads at once.

The forward pass is decoding's, with the selection as a table of one-token pages. A key row is MAIN
columns, which are the value too, and then REST.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from ..hardware import has_shared_memory, takes_large_tiles
from ..paged_attention import Pages, attend
from ..tiles import LOG2_E, block, dot, load_tile, store_tile
from .spans import chunk_rows


@triton.jit
def _query_grad_kernel(
    query_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_grad_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    selection_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    query_grad_ptr: tl.tensor,
    key_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    logit_grad_ptr: tl.tensor,
    scale: tl.tensor,
    places: tl.tensor,
    HEADS: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Some heads of one query. It leaves their weights and logit gradients for the keys' kernel."""
    parts: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (tl.program_id(0) // parts).to(tl.int64)
    member = tl.program_id(0) % parts * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    head, real = row * HEADS + member, member < HEADS
    query_main = load_tile(query_ptr + head * (MAIN + REST), real, MAIN, BLOCK_MAIN)
    query_rest = load_tile(query_ptr + head * (MAIN + REST) + MAIN, real, REST, BLOCK_REST)
    out_grad = load_tile(out_grad_ptr + head * MAIN, real, MAIN, BLOCK_MAIN)
    out = load_tile(out_ptr + head * MAIN, real, MAIN, BLOCK_MAIN)
    mean = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), axis=1)
    log_sum = tl.load(log_sum_ptr + head, mask=real, other=0.0)
    grad_main = tl.zeros([BLOCK_HEADS, BLOCK_MAIN], tl.float32)
    grad_rest = tl.zeros([BLOCK_HEADS, BLOCK_REST], tl.float32)
    length = tl.load(lengths_ptr + row)
    for start in range(0, length, BLOCK_KEYS):
        place = start + tl.arange(0, BLOCK_KEYS)
        index = tl.load(selection_ptr + row * places + place, mask=place < length, other=-1)
        key = key_ptr + index.to(tl.int64) * (MAIN + REST)
        key_main = load_tile(key, index >= 0, MAIN, BLOCK_MAIN)
        key_rest = load_tile(key + MAIN, index >= 0, REST, BLOCK_REST)
        logits = dot(query_rest, tl.trans(key_rest), dot(query_main, tl.trans(key_main)))
        weights = tl.exp2(logits * (scale * LOG2_E) - log_sum[:, None])
        weights = tl.where(index[None, :] >= 0, weights, 0.0)
        logit_grad = weights * (dot(out_grad, tl.trans(key_main)) - mean[:, None]) * scale
        grad_main = dot(logit_grad, key_main, grad_main)
        grad_rest = dot(logit_grad, key_rest, grad_rest)
        at = head[:, None] * places + place[None, :]
        inside = real[:, None] & (place[None, :] < places)
        tl.store(weights_ptr + at, weights, mask=inside)
        tl.store(logit_grad_ptr + at, logit_grad, mask=inside)
    store_tile(query_grad_ptr + head * (MAIN + REST), real, MAIN, grad_main)
    store_tile(query_grad_ptr + head * (MAIN + REST) + MAIN, real, REST, grad_rest)


@triton.jit
def _key_grad_kernel(
    query_ptr: tl.tensor,
    out_grad_ptr: tl.tensor,
    selection_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    key_grad_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    logit_grad_ptr: tl.tensor,
    places: tl.tensor,
    HEADS: tl.constexpr,
    MAIN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Some keys of one query, summed over all heads, so that each takes one atomic addition."""
    parts = tl.cdiv(places, BLOCK_KEYS)
    row, start = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * BLOCK_KEYS
    length = tl.load(lengths_ptr + row)
    if start >= length:
        return
    place = start + tl.arange(0, BLOCK_KEYS)
    index = tl.load(selection_ptr + row * places + place, mask=place < length, other=-1)
    member = tl.arange(0, BLOCK_HEADS)
    head, real = row * HEADS + member, member < HEADS
    at = head[None, :] * places + place[:, None]
    inside = real[None, :] & (place[:, None] < places)
    weights = tl.load(weights_ptr + at, mask=inside, other=0.0)
    logit_grad = tl.load(logit_grad_ptr + at, mask=inside, other=0.0)
    target = key_grad_ptr + index.to(tl.int64)[:, None] * WIDTH
    for first in range(0, WIDTH, BLOCK_COLUMNS):
        column = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
        in_key, in_value = real[:, None] & (column < WIDTH), real[:, None] & (column < MAIN)
        query = tl.load(query_ptr + head[:, None] * WIDTH + column, mask=in_key, other=0.0)
        out_grad = tl.load(out_grad_ptr + head[:, None] * MAIN + column, mask=in_value, other=0.0)
        grad = dot(weights, out_grad, dot(logit_grad, query))
        wanted = (index[:, None] >= 0) & (column < WIDTH)
        tl.atomic_add(target + column, grad, mask=wanted, sem="relaxed")


def _tiles(heads: int, key: torch.Tensor) -> tuple[dict[str, int], dict[str, int]]:
    """For the queries' kernel and for the keys'."""
    if key.shape[-1] > 576 or heads > 128 or not takes_large_tiles(key):
        fits = key.element_size() == 2 or has_shared_memory(key.device, 104)  # An L40S has 99.
        sizes = (16 if fits else 8, 16, 4, 1), (16, 64, 4, 1)
    elif heads <= 32:
        sizes = (16, 64, 4, 2) if heads <= 16 else (32, 32, 4, 2), (128, 64, 4, 2)
    else:
        sizes = (64, 64, 8, 1), (128, 64, 8, 3)
    launch = "num_warps", "num_stages"
    return (
        dict(zip(("BLOCK_HEADS", "BLOCK_KEYS", *launch), sizes[0], strict=True)),
        dict(zip(("BLOCK_KEYS", "BLOCK_COLUMNS", *launch), sizes[1], strict=True)),
    )


class LatentAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value_width: int,
        selection: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        places = torch.arange(1, selection.shape[1] + 1, device=key.device, dtype=torch.int32)
        lengths = ((selection >= 0) * places).amax(1)
        log_sum = query.new_empty(query.shape[:2], dtype=torch.float32)
        out = attend(query, key, Pages(selection, lengths, 1), scale, value_width, log_sum)
        ctx.save_for_backward(query, key, out, log_sum, selection, lengths)
        ctx.scale = scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, out, log_sum, selection, lengths = ctx.saved_tensors
        (rows, heads, width), main, places = query.shape, out.shape[-1], selection.shape[1]
        query_tiles, key_tiles = _tiles(heads, key)
        query_grad, key_grad = torch.empty_like(query), torch.zeros_like(key, dtype=torch.float32)
        chunk = min(rows, chunk_rows(triton.cdiv(heads * places, 4), key.device))
        pairs = query.new_empty(2, chunk, heads, places)
        for start in range(0, rows, chunk):
            by_row = query, out, out_grad, log_sum, selection, lengths, query_grad
            q, o, do, lse, chosen, counts, dq = (x[start : start + chunk] for x in by_row)
            do = do.contiguous()
            _query_grad_kernel[(len(q) * triton.cdiv(heads, query_tiles["BLOCK_HEADS"]),)](
                *(q, o, do, lse, chosen, counts, dq, key, *pairs, ctx.scale, places),
                *(heads, main, width - main, block(main), block(width - main)),
                **query_tiles,
            )
            _key_grad_kernel[(len(q) * triton.cdiv(places, key_tiles["BLOCK_KEYS"]),)](
                *(q, do, chosen, counts, key_grad, *pairs, places),
                *(heads, main, width, block(heads)),
                **key_tiles,
            )
        return query_grad, key_grad.to(key.dtype), None, None, None
