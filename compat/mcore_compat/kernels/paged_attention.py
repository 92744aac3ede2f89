"""Attention of one new token per sequence over a paged cache (layouts: see `cache_write`)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .hardware import takes_large_tiles
from .twin import Twin

PAGE = 16  # Slots to a page.

_PROGRAMS_TO_FILL_GPU = 512
_WAVES = 4
_MIN_SPLIT_TOKENS = 128
_TILE_BYTES = 32768
_TILE_HEADS = 16


class Pages(NamedTuple):
    """For each sequence: its pages in order, and how many slots it fills (0 for an idle row).

    With pages of `size` 1, the table is any list of slots. A page of -1 is passed over.
    """

    table: torch.Tensor
    lengths: torch.Tensor
    size: int = PAGE
    shared: torch.Tensor | None = None
    """Bundles of up to `bundle_size` neighbours that begin with the same tokens, which are then
    read only from the first one's slots. `[sequences, 2]`: how many tokens, and in a bundle's first
    row how many sequences. Every row is in a bundle, if only of one and with no tokens."""
    most_shared: int = 0
    """About how many tokens a bundle may share, to size the work by."""

    def slots(self) -> torch.Tensor:
        """`[sequences, positions]`"""
        within = torch.arange(self.size, device=self.table.device, dtype=self.table.dtype)
        return (self.table[..., None] * self.size + within).flatten(1)


def bundle_size(queries_per_key: int) -> int:
    return max(1, _TILE_HEADS // queries_per_key)


def _paged_attention(
    query: torch.Tensor, cache: torch.Tensor, pages: Pages, scale: float, value_width: int
) -> torch.Tensor:
    """`[sequences, heads, key width]` queries to `[sequences, heads, value_width]` outputs.

    The key is the start of a cache row. If it takes the whole row (MLA), so is the value;
    otherwise the value is the rest. Idle rows outside a bundle give zeros.
    """
    key_width = query.shape[-1]
    positions = torch.arange(max(int(pages.lengths.max()), 1), device=query.device)
    slots = pages.slots()[:, positions]
    rows = cache[slots].transpose(1, 2)
    value = rows[..., :value_width] if key_width == cache.shape[-1] else rows[..., key_width:]
    output = F.scaled_dot_product_attention(
        query.unflatten(1, (cache.shape[1], -1)),
        rows[..., :key_width],
        value,
        attn_mask=((positions < pages.lengths[:, None]) & (slots >= 0))[:, None, None],
        scale=scale,
    )
    return output.flatten(1, 2)


@triton.jit
def _attend_kernel(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    scale: tl.tensor,
    table_stride: tl.tensor,
    SHARED_SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    LATENT: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_MAIN: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Some query heads of one group and sequence, over one split of its tokens.

    A cache row is MAIN columns and then REST. With LATENT both are key, and MAIN is the value too.
    The first SHARED_SPLITS cover a bundle's common slots, for the heads of all its sequences.
    """
    programs: tl.constexpr = GROUPS * ((QUERIES + BLOCK_HEADS - 1) // BLOCK_HEADS)
    sequence, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    group, split, splits = program % GROUPS, tl.program_id(1), tl.num_programs(1)
    member = program // GROUPS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    first, stop, count = 0, tl.load(lengths_ptr + sequence).to(tl.int32), 1
    piece, pieces = split - SHARED_SPLITS, splits - SHARED_SPLITS
    if shared_ptr is not None:
        first = tl.load(shared_ptr + 2 * sequence)
        if split < SHARED_SPLITS:
            count = tl.load(shared_ptr + 2 * sequence + 1)
            if count == 0:
                return
            stop, first = first, first * 0
            piece, pieces = split, pieces * 0 + SHARED_SPLITS
    head = ((sequence + member // QUERIES) * GROUPS + group) * QUERIES + member % QUERIES
    main, rest = tl.arange(0, BLOCK_MAIN)[None, :], tl.arange(0, BLOCK_REST)[None, :]
    real = (member < count * QUERIES)[:, None]
    query = query_ptr + head[:, None] * (MAIN + LATENT * REST)
    query_main = tl.load(query + main, mask=real & (main < MAIN), other=0.0)
    if LATENT:
        query_rest = tl.load(query + MAIN + rest, mask=real & (rest < REST), other=0.0)

    share = tl.cdiv(tl.maximum(stop - first, 0), pieces * BLOCK_TOKENS) * BLOCK_TOKENS
    first += piece * share
    stop = tl.minimum(stop, first + share)
    peak = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    output = tl.zeros([BLOCK_HEADS, BLOCK_MAIN], tl.float32)
    for start in range(first, stop, BLOCK_TOKENS):
        token = start + tl.arange(0, BLOCK_TOKENS)
        page = tl.load(table_ptr + sequence * table_stride + token // PAGE, token < stop, -1)
        seen = page >= 0
        slot = page.to(tl.int64) * PAGE + token % PAGE
        row = cache_ptr + (slot[:, None] * GROUPS + group) * (MAIN + REST)
        row_main = tl.load(row + main, mask=seen[:, None] & (main < MAIN), other=0.0)
        row_rest = tl.load(row + MAIN + rest, mask=seen[:, None] & (rest < REST), other=0.0)
        scores = tl.dot(query_main, tl.trans(row_main), input_precision="ieee")
        if LATENT:
            scores += tl.dot(query_rest, tl.trans(row_rest), input_precision="ieee")
            value = row_main
        else:
            value = row_rest
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        output *= decay[:, None]
        output += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1.0)  # Only an empty split has less.
    part = head * splits + split
    output /= total[:, None]
    tl.store(out_ptr + part[:, None] * MAIN + main, output, mask=real & (main < MAIN))
    if log_sum_ptr is not None:
        tl.store(log_sum_ptr + part, peak + tl.log2(total), mask=member < count * QUERIES)


@triton.jit
def _merge_kernel(
    parts_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    head, split, column = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_WIDTH)
    part = head * splits + split
    log_sum = tl.load(log_sum_ptr + part, mask=split < splits, other=float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    inside = (split < splits)[:, None] & (column < WIDTH)[None, :]
    parts = tl.load(parts_ptr + part[:, None] * WIDTH + column[None, :], mask=inside, other=0.0)
    merged = tl.sum(parts * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out_ptr + head * WIDTH + column, merged, mask=column < WIDTH)


_MAX_SPLITS = 32


def _tiles(queries: int, cache: torch.Tensor, block_main: int, gathers: bool) -> dict[str, int]:
    heads, tokens = (
        _TILE_HEADS,
        min(64, max(16, _TILE_BYTES // (block_main * cache.element_size()))),
    )
    if (gathers or queries > 16) and cache.shape[-1] <= 576 and takes_large_tiles(cache):
        heads, tokens = min(64, max(16, triton.next_power_of_2(queries))), 64
    warps = 8 if heads == 64 else 4
    return {"BLOCK_HEADS": heads, "BLOCK_TOKENS": tokens, "num_warps": warps, "num_stages": 2}


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    pages: Pages,
    scale: float,
    value_width: int,
    log_sum: torch.Tensor | None = None,
) -> torch.Tensor:
    """`log_sum` receives log2 of each head's softmax denominator, for a backward pass."""
    sequences, heads, key_width = query.shape
    _, groups, width = cache.shape
    rest, latent = width - value_width, key_width == width
    block_main, block_rest = (max(16, triton.next_power_of_2(x)) for x in (value_width, rest))
    tiles = _tiles(heads // groups, cache, block_main, pages.size == 1)
    programs = sequences * groups * triton.cdiv(heads // groups, tiles["BLOCK_HEADS"])
    # Few sequences cannot fill the GPU, so each is cut into splits that are merged afterwards.
    longest = pages.table.shape[1] * pages.size
    wanted = _PROGRAMS_TO_FILL_GPU // programs if log_sum is None else 1
    splits = max(1, min(wanted, longest // _MIN_SPLIT_TOKENS, _MAX_SPLITS))
    if not latent:  # With long programs, a last wave that fills only part of the GPU is costly.
        wanted = _WAVES * _PROGRAMS_TO_FILL_GPU // programs
        splits = max(splits, min(wanted, longest // (_WAVES * _MIN_SPLIT_TOKENS), _MAX_SPLITS))

    shared_splits = 0
    if pages.shared is not None:
        wanted = _PROGRAMS_TO_FILL_GPU * bundle_size(heads // groups) // programs
        shared_splits = max(1, min(wanted, pages.most_shared // _MIN_SPLIT_TOKENS, _MAX_SPLITS))
        splits += shared_splits

    parts = out = query.new_empty(sequences, heads, value_width)
    if splits > 1:
        parts = query.new_empty(sequences * heads, splits, value_width, dtype=torch.float32)
        log_sum = parts.new_empty(sequences * heads, splits)
    _attend_kernel[programs, splits](
        *(query, cache, *pages[:2], pages.shared, parts, log_sum, scale / math.log(2)),
        pages.table.stride(0),
        SHARED_SPLITS=shared_splits,
        GROUPS=groups,
        QUERIES=heads // groups,
        MAIN=value_width,
        REST=rest,
        LATENT=latent,
        PAGE=pages.size,
        BLOCK_MAIN=block_main,
        BLOCK_REST=block_rest,
        **tiles,
    )
    if splits > 1:
        block = triton.next_power_of_2(splits)
        _merge_kernel[(sequences * heads,)](
            *(parts, log_sum, out, splits, value_width, block, block_main),
            num_warps=1 if block * block_main <= 1024 else 4,
        )
    return out


paged_attention = Twin(_paged_attention, attend)
