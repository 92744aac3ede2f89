"""From an attention layer's input projection to its cache: norms, RoPE and the write, fused.

A cache is `[slots, key-value heads, width]`. A GQA row holds the key and then the value. An MLA
row holds the latent and then the rotated key that all heads share. All tensors are contiguous.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .chain import chained, link
from .pointwise import rms_norm
from .twin import Twin

_HEADS_AT_ONCE = 16


class Placement(NamedTuple):
    """For each token: the fp32 cosines and sines of its position, and its slot in the cache."""

    cos: torch.Tensor
    sin: torch.Tensor
    slots: torch.Tensor


def rotate(first: torch.Tensor, second: torch.Tensor, at: Placement) -> torch.Tensor:
    """RoPE on `[tokens, heads, half]` partners. The result has them half a width apart."""
    cos, sin = at.cos[:, None], at.sin[:, None]
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return rotated.to(first.dtype)


def _write_gqa(
    qkv: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    at: Placement,
    cache: torch.Tensor,
    centered: bool = False,
    gated: bool = False,
) -> torch.Tensor:
    """Cache the keys and values in mcore's fused `qkv`; return `[tokens, heads, width]` queries.

    RoPE may cover only the start of a head. With `gated`, each group has gates after its queries.
    """
    groups, width, half = cache.shape[1], cache.shape[2] // 2, at.cos.shape[1]
    heads = qkv.view(len(qkv), groups, -1, width)
    query, key, value = heads[:, :, :-2], heads[:, :, -2], heads[:, :, -1]
    query = query.chunk(1 + gated, dim=2)[0].flatten(1, 2)

    def place(x: torch.Tensor, norm: torch.Tensor | None) -> torch.Tensor:
        if norm is not None:
            x = rms_norm.reference(x, norm, eps, centered=centered)
        first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([rotate(first, second, at), rest], dim=-1)

    query, key = place(query, q_norm), place(key, k_norm)
    cache[at.slots] = torch.cat([key, value], dim=-1)
    return query


@triton.jit
def _load_norm(
    q_ptr: tl.tensor, k_ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, is_query: tl.tensor
) -> tl.tensor:
    q_weight = tl.load(q_ptr + at, mask=inside, other=0.0)
    return tl.where(is_query, q_weight, tl.load(k_ptr + at, mask=inside, other=0.0)).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _write_gqa_kernel(
    qkv_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    GATES: tl.constexpr,
    OFFSET: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each token and group has a row for each query head, then its key, then its value."""
    link(CHAINED)
    number = tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    head, owner = number % (QUERIES + 2), number // (QUERIES + 2)
    token, group = tl.minimum(owner // GROUPS, tokens - 1), owner % GROUPS
    column = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = column < HALF
    inside = (owner < tokens * GROUPS) & in_half
    is_query = head < QUERIES
    slot = tl.load(slots_ptr + token).to(tl.int64)
    left, right = column, column + HALF
    if PAIRS < HALF:  # The channels that RoPE leaves alone form pairs too, with an angle of 0.
        left = tl.where(column < PAIRS, column, column + PAIRS)
        right = tl.where(column < PAIRS, column + PAIRS, right)
    source = qkv_ptr + (number + tl.where(is_query, owner, owner + 1) * GATES) * 2 * HALF
    raw_first = tl.load(source + left, mask=inside, other=0.0).to(tl.float32)
    raw_second = tl.load(source + right, mask=inside, other=0.0).to(tl.float32)
    first, second = raw_first, raw_second
    if q_norm_ptr is not None:
        square = tl.sum(first * first + second * second, axis=1, keep_dims=True)
        scale = tl.rsqrt(square / (2 * HALF) + eps)
        first *= scale * (_load_norm(q_norm_ptr, k_norm_ptr, left, in_half, is_query) + OFFSET)
        second *= scale * (_load_norm(q_norm_ptr, k_norm_ptr, right, in_half, is_query) + OFFSET)
    cos = tl.load(cos_ptr + token * PAIRS + column, mask=column < PAIRS, other=1.0)
    sin = tl.load(sin_ptr + token * PAIRS + column, mask=column < PAIRS, other=0.0)
    low = tl.where(head > QUERIES, raw_first, first * cos - second * sin)
    high = tl.where(head > QUERIES, raw_second, second * cos + first * sin)

    out = out_ptr + (owner * QUERIES + head) * 2 * HALF
    tl.store(out + left, low, mask=inside & is_query)
    tl.store(out + right, high, mask=inside & is_query)
    row = cache_ptr + ((slot * GROUPS + group) * 2 + head - QUERIES) * 2 * HALF
    tl.store(row + left, low, mask=inside & ~is_query)
    tl.store(row + right, high, mask=inside & ~is_query)


def _write_gqa_triton(
    qkv: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    at: Placement,
    cache: torch.Tensor,
    centered: bool = False,
    gated: bool = False,
) -> torch.Tensor:
    groups, width = cache.shape[1], cache.shape[2] // 2
    queries = (qkv.shape[1] // (groups * width) - 2) // (1 + gated)
    sizes = groups, queries, queries * gated, float(centered), width // 2, at.cos.shape[1]
    out = qkv.new_empty(len(qkv), groups * queries, width)
    blocks = _HEADS_AT_ONCE, triton.next_power_of_2(width // 2)
    _write_gqa_kernel[(triton.cdiv(len(qkv) * groups * (queries + 2), _HEADS_AT_ONCE),)](
        qkv, q_norm, k_norm, *at, cache, out, eps, len(qkv), *sizes, *blocks, **chained(qkv)
    )
    return out


write_gqa = Twin(_write_gqa, _write_gqa_triton)


def _write_mla(
    query: torch.Tensor,
    kv: torch.Tensor,
    kv_norm: torch.Tensor,
    eps: float,
    at: Placement,
    cache: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Cache the down projection `kv`. Each query's tail, rotated, ends a row of `out`."""
    rank = len(kv_norm)
    latent = F.rms_norm(kv[:, None, :rank], [rank], kv_norm, eps)
    key, tail = kv[:, None, rank:], query[..., rank - kv.shape[1] :]
    cache[at.slots] = torch.cat([latent, rotate(key[..., 0::2], key[..., 1::2], at)], dim=-1)
    out[..., -tail.shape[-1] :] = rotate(tail[..., 0::2], tail[..., 1::2], at)


@triton.jit
def _rotate_pairs(
    source: tl.tensor,
    target: tl.tensor,
    pair: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
    STEP: tl.constexpr = 2,
) -> None:
    """Partners are neighbours or, with a STEP of 1, half a width apart, as in the target."""
    even = tl.load(source + STEP * pair, mask=inside, other=0.0).to(tl.float32)
    odd = tl.load(source + STEP * pair + (1 if STEP == 2 else HALF), mask=inside, other=0.0).to(
        tl.float32
    )
    tl.debug_barrier()  # The target may be the source.
    tl.store(target + pair, even * cos - odd * sin, mask=inside)
    tl.store(target + HALF + pair, odd * cos + even * sin, mask=inside)


@triton.jit
def _write_mla_kernel(
    query_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    source = kv_ptr + token * (RANK + 2 * HALF)
    row = cache_ptr + tl.load(slots_ptr + token).to(tl.int64) * (RANK + 2 * HALF)
    column = tl.arange(0, BLOCK_RANK)
    latent = tl.load(source + column, mask=column < RANK, other=0.0).to(tl.float32)
    weight = tl.load(norm_ptr + column, mask=column < RANK, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * weight
    tl.store(row + column, latent, mask=column < RANK)

    pair = tl.arange(0, BLOCK_HALF)[None, :]
    cos = tl.load(cos_ptr + token * HALF + pair, mask=pair < HALF, other=0.0)
    sin = tl.load(sin_ptr + token * HALF + pair, mask=pair < HALF, other=0.0)
    _rotate_pairs(source + RANK, row + RANK, pair, pair < HALF, cos, sin, HALF)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    tail = query_ptr + (token * HEADS + head + 1) * WIDTH - 2 * HALF
    out = out_ptr + (token * HEADS + head + 1) * OUT_WIDTH - 2 * HALF
    _rotate_pairs(tail, out, pair, (head < HEADS) & (pair < HALF), cos, sin, HALF)


def _write_mla_triton(
    query: torch.Tensor,
    kv: torch.Tensor,
    kv_norm: torch.Tensor,
    eps: float,
    at: Placement,
    cache: torch.Tensor,
    out: torch.Tensor,
) -> None:
    tokens, heads, width = query.shape
    sizes = heads, len(kv_norm), at.cos.shape[1]
    _write_mla_kernel[(tokens,)](
        *(query, kv, kv_norm, *at, cache, out, eps, width, out.shape[2], *sizes),
        *map(triton.next_power_of_2, sizes),
    )


write_mla = Twin(_write_mla, _write_mla_triton)


def _rotate_starts(heads: torch.Tensor, at: Placement, pairs: bool) -> None:
    """RoPE in place on the start of `[tokens, heads, width]`. With `pairs`, partners adjoin."""
    lead = heads[..., : 2 * at.cos.shape[1]]
    first, second = (lead[..., 0::2], lead[..., 1::2]) if pairs else lead.chunk(2, dim=-1)
    lead.copy_(rotate(first, second, at))


@triton.jit
def _rotate_starts_kernel(
    heads_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None]
    pair, lead = tl.arange(0, BLOCK_HALF)[None, :], heads_ptr + (token * HEADS + head) * WIDTH
    cos = tl.load(cos_ptr + token * HALF + pair, mask=pair < HALF, other=0.0)
    sin = tl.load(sin_ptr + token * HALF + pair, mask=pair < HALF, other=0.0)
    _rotate_pairs(lead, lead, pair, (head < HEADS) & (pair < HALF), cos, sin, HALF, STEP)


def _rotate_starts_triton(heads: torch.Tensor, at: Placement, pairs: bool) -> None:
    sizes = heads.shape[1], at.cos.shape[1]
    _rotate_starts_kernel[(len(heads),)](
        heads, *at[:2], 1 + pairs, heads.shape[2], *sizes, *map(triton.next_power_of_2, sizes)
    )


rotate_starts = Twin(_rotate_starts, _rotate_starts_triton)
