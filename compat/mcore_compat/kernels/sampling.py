"""Draws a token from each row of logits, on the device."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from .twin import Twin

_CHUNK = 4096


def _nucleus_floor(logits: torch.Tensor, temperature: float, top_p: float) -> torch.Tensor:
    """Each row's largest logit at or above which lies `top_p` of the probability, or more."""
    best = logits.sort(descending=True).values
    reached = (best / temperature).softmax(dim=1).cumsum(dim=1)
    return best.gather(1, (reached[:, :-1] < top_p).sum(dim=1, keepdim=True)).squeeze(1)


@triton.jit
def _around(
    row_ptr: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits above `pivot`, the least of those, and the largest of the rest."""
    weight = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = -above
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + column, mask=column < VOCABULARY, other=float("-inf"))
        weight += tl.where(logits > pivot, tl.exp((logits - peak) * inverse_temperature), 0.0)
        above = tl.where(logits > pivot, tl.minimum(above, logits), above)
        below = tl.where(logits <= pivot, tl.maximum(below, logits), below)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _nucleus_floor_kernel(
    logits_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    top_p: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bisects in place of a sort. Both ends are always logits of the row, so they come to meet."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr, peak = logits_ptr + row * VOCABULARY, tl.load(peaks_ptr + row)
    total, low, _ = _around(row_ptr, float("-inf"), peak, inverse_temperature, VOCABULARY, BLOCK)
    high = peak
    while low < high:
        middle = (low + high) / 2
        pivot = tl.where((low < middle) & (middle < high), middle, low)
        weight, above, below = _around(row_ptr, pivot, peak, inverse_temperature, VOCABULARY, BLOCK)
        low = tl.where(weight >= top_p * total, above, low)
        high = tl.where(weight >= top_p * total, high, below)
    tl.store(out_ptr + row, high)


def _nucleus_floor_triton(logits: torch.Tensor, temperature: float, top_p: float) -> torch.Tensor:
    rows, vocabulary = logits.shape
    out, block = logits.new_empty(rows), min(triton.next_power_of_2(vocabulary), 2 * _CHUNK)
    _nucleus_floor_kernel[(rows,)](
        logits, logits.amax(dim=1), out, 1 / temperature, top_p, vocabulary, block, num_warps=16
    )
    return out


nucleus_floor = Twin(_nucleus_floor, _nucleus_floor_triton)


def lowest_kept(
    logits: torch.Tensor, temperature: float, top_k: int, top_p: float
) -> torch.Tensor | None:
    """Each row's smallest logit that survives top-k and then top-p; None if all survive."""
    if top_k == 1:
        return logits.amax(dim=1)
    cuts = 0 < top_k < logits.shape[1]
    if cuts:
        logits = logits.topk(top_k, sorted=False).values
    if top_p < 1:
        return nucleus_floor(logits, temperature, top_p)
    return logits.amin(dim=1) if cuts else None


def _draw(
    logits: torch.Tensor, temperature: float, floor: torch.Tensor | None, uniform: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and their log-probs, by inverting each row's distribution at `uniform` in [0, 1).

    Logits under `floor` are never drawn, but the log-probs are those of the full vocabulary.
    """
    log_probs = (logits / temperature).log_softmax(dim=1)
    weights = log_probs.exp()
    if floor is not None:
        weights *= logits >= floor[:, None]
    reached = weights.cumsum(dim=1, dtype=torch.float64)
    tokens = (reached[:, :-1] <= uniform[:, None] * reached[:, -1:]).sum(dim=1)
    return tokens, log_probs.gather(1, tokens[:, None]).squeeze(1)


@triton.jit
def _chunk_weights(
    logits_ptr: tl.tensor,
    floor_ptr: tl.tensor,
    row: tl.tensor,
    chunk: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's largest scaled logit, and its weights relative to that: all, and those kept."""
    column = chunk * CHUNK + tl.arange(0, CHUNK)
    logits = tl.load(logits_ptr + row * VOCABULARY + column, column < VOCABULARY, float("-inf"))
    peak = tl.max(logits) * inverse_temperature
    weights = tl.exp(logits * inverse_temperature - peak)
    kept = weights
    if floor_ptr is not None:
        kept = tl.where(logits >= tl.load(floor_ptr + row), weights, 0.0)
    return peak, weights, kept


@triton.jit
def _pick(weights: tl.tensor, fraction: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The entry that `fraction` of the total falls in, and how far into it. Never a zero entry."""
    index = tl.arange(0, SIZE)
    left = fraction * tl.sum(weights) - (tl.cumsum(weights) - weights)
    first = tl.min(tl.where(weights > 0, index, SIZE)) % SIZE
    last_reached = tl.max(tl.where((weights > 0) & (left >= 0), index, first))
    picked = tl.where(fraction > 0, last_reached, first)
    here = index == picked
    into = tl.sum(tl.where(here, left, 0.0)) / tl.sum(tl.where(here, weights, 0.0))
    return picked, tl.where(fraction > 0, into, 0.0)


@triton.jit
def _chunk_kernel(
    logits_ptr: tl.tensor,
    floor_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    peak, weights, kept = _chunk_weights(
        logits_ptr, floor_ptr, row, chunk, inverse_temperature, VOCABULARY, CHUNK
    )
    sums = sums_ptr + (row * tl.num_programs(1) + chunk) * 3
    tl.store(sums, peak)
    tl.store(sums + 1, tl.sum(weights))
    tl.store(sums + 2, tl.sum(kept))


@triton.jit
def _draw_kernel(
    logits_ptr: tl.tensor,
    floor_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    uniform_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Picks a chunk by its sum, then reads that chunk alone again to pick the token."""
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_CHUNKS)
    sums = sums_ptr + (row * CHUNKS + index) * 3
    peaks = tl.load(sums, mask=index < CHUNKS, other=float("-inf"))
    scales = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(scales * tl.load(sums + 1, mask=index < CHUNKS, other=0.0))
    kept_sums = scales * tl.load(sums + 2, mask=index < CHUNKS, other=0.0)
    chunk, fraction = _pick(kept_sums, tl.load(uniform_ptr + row), BLOCK_CHUNKS)
    _, _, kept = _chunk_weights(
        logits_ptr, floor_ptr, row, chunk, inverse_temperature, VOCABULARY, CHUNK
    )
    offset, _ = _pick(kept, fraction, CHUNK)
    token = chunk * CHUNK + offset
    scaled = tl.load(logits_ptr + row * VOCABULARY + token) * inverse_temperature
    tl.store(tokens_ptr + row, token)
    tl.store(log_probs_ptr + row, scaled - tl.max(peaks) - tl.log(total))


def _draw_triton(
    logits: torch.Tensor, temperature: float, floor: torch.Tensor | None, uniform: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, _CHUNK)
    shared = logits, floor, logits.new_empty(rows, chunks, 3), 1 / temperature, vocabulary, _CHUNK
    tokens, log_probs = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)
    _chunk_kernel[rows, chunks](*shared)
    _draw_kernel[(rows,)](
        *shared, uniform, tokens, log_probs, chunks, max(2, triton.next_power_of_2(chunks))
    )
    return tokens, log_probs


draw = Twin(_draw, _draw_triton)
