"""Attention of one new token per sequence over a paged cache (layouts: see `cache_write`)."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .chain import chains, start_next, wait_for_last
from .hardware import is_hopper, takes_large_tiles
from .tiles import block, dot, load_tile, store_tile
from .twin import Twin

PAGE = 16  # Slots to a page.

_WARPS_TO_FILL_GPU = 1024
_LEAST_TILES = 2  # In a split.
_LONG, _WAVES = 2048, 8  # A split is cut down to so many tokens, within so many fillings.
_MAX_SPLITS = 32
_HELD_PAGES = tl.constexpr(32)
_TILE_HEADS = 16


class Bundles(NamedTuple):
    """Up to `bundle_size` neighbours that begin with the same tokens read only the first one's."""

    shared: torch.Tensor
    """For each sequence: how many such tokens, or 0 if it is in no bundle. In int32."""
    rows: torch.Tensor
    """`[bundles, 2]`, in int32: the first sequence, and how many there are. That may be none."""
    longest: int
    """About how many tokens a bundle may share, to size the work by."""


class Pages(NamedTuple):
    """For each sequence: its pages in order, and how many slots it fills (0 for an idle row).

    With pages of `size` 1, the table is any list of slots, where -1 is passed over.
    """

    table: torch.Tensor
    lengths: torch.Tensor
    size: int = PAGE
    bundles: Bundles | None = None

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


@triton.jit(do_not_specialize=["shared_programs"])
def _attend_kernel(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    bundles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    whole_ptr: tl.tensor,
    scale: tl.tensor,
    table_stride: tl.tensor,
    shared_programs: tl.tensor,
    splits: tl.tensor,
    OVERLAP: tl.constexpr,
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
    A head's first SHARED_SPLITS, and the first programs, are for a bundle's common tokens.
    With `whole_ptr`, an earlier launch has done those, and this one adds them to its only split.
    """
    if whole_ptr is None:
        start_next(OVERLAP)
    each: tl.constexpr = GROUPS * ((QUERIES + BLOCK_HEADS - 1) // BLOCK_HEADS)
    number, program = tl.program_id(0) // each, tl.program_id(0) % each
    group, member = program % GROUPS, program // GROUPS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    own = number - shared_programs // each
    pieces = 1 if whole_ptr is not None else splits - SHARED_SPLITS
    sequence, count, piece = own // pieces, 1, own % pieces
    split = SHARED_SPLITS + piece
    if bundles_ptr is not None:  # noqa: SIM102  # Only the outer test is made when compiling.
        if own < 0:
            bundle = bundles_ptr + number // SHARED_SPLITS * 2
            sequence, count = tl.load(bundle), tl.load(bundle + 1)
            split, piece, pieces = number % SHARED_SPLITS, number % SHARED_SPLITS, SHARED_SPLITS
    sequence = sequence.to(tl.int64)
    first, stop = 0, tl.load(lengths_ptr + sequence).to(tl.int32)
    if shared_ptr is not None:
        common = tl.load(shared_ptr + sequence, count > 0, 0)
        first, stop = tl.where(own < 0, 0, common), tl.where(own < 0, common, stop)
    head = ((sequence + member // QUERIES) * GROUPS + group) * QUERIES + member % QUERIES
    real, query = member < count * QUERIES, query_ptr + head * (MAIN + LATENT * REST)
    query_main = load_tile(query, real, MAIN, BLOCK_MAIN)
    if LATENT:
        query_rest = load_tile(query + MAIN, real, REST, BLOCK_REST)

    aligned = first // PAGE * PAGE
    share = tl.cdiv(tl.maximum(stop - aligned, 0), pieces * BLOCK_TOKENS) * BLOCK_TOKENS
    aligned += piece * share
    stop = tl.minimum(stop, aligned + share)
    peak = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    output = tl.zeros([BLOCK_HEADS, BLOCK_MAIN], tl.float32)
    table, lane = table_ptr + sequence * table_stride, tl.arange(0, BLOCK_TOKENS)
    # With a window's page numbers in registers, several tiles can be on their way at once.
    window: tl.constexpr = _HELD_PAGES * PAGE if PAGE > 1 else 2**30
    for base in range(aligned, stop, window):
        if PAGE > 1:
            numbers = base // PAGE + tl.arange(0, _HELD_PAGES)
            held = tl.load(table + numbers, numbers * PAGE < stop, -1)
        for start in range(base, tl.minimum(stop, base + window), BLOCK_TOKENS):
            token = start + lane
            if PAGE > 1:
                page = tl.zeros([BLOCK_TOKENS], tl.int32)
                for k in tl.static_range(BLOCK_TOKENS // PAGE):
                    one = tl.sum(tl.where(numbers == start // PAGE + k, held, 0))
                    page = tl.where(lane >= k * PAGE, one, page)
                seen = (token >= first) & (token < stop)
            else:
                page = tl.load(table + token, token < stop, -1)
                seen = page >= 0
            slot = page.to(tl.int64) * PAGE + lane % PAGE
            row = cache_ptr + (slot * GROUPS + group) * (MAIN + REST)
            row_main = load_tile(row, seen, MAIN, BLOCK_MAIN)
            row_rest = load_tile(row + MAIN, seen, REST, BLOCK_REST)
            scores = dot(query_main, tl.trans(row_main))
            if LATENT:
                scores = dot(query_rest, tl.trans(row_rest), scores)
            scores = tl.where(seen[None, :], scores * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, axis=1)
            output = dot(weights, row_main if LATENT else row_rest, output * decay[:, None])
            peak = new_peak

    if whole_ptr is not None:
        wait_for_last(OVERLAP)
        for k in tl.static_range(SHARED_SPLITS):
            part, bundled = head * splits + k, real & (first > 0)
            log_sum = tl.load(log_sum_ptr + part, bundled, float("-inf"))
            other = load_tile(out_ptr + part * MAIN, bundled, MAIN, BLOCK_MAIN)
            new_peak = tl.maximum(peak, log_sum)
            weight, decay = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
            total, peak = total * decay + weight, new_peak
            output = output * decay[:, None] + other * weight[:, None]
    total = tl.maximum(total, 1.0)  # Only an empty split has less.
    output /= total[:, None]
    if whole_ptr is not None:
        store_tile(whole_ptr + head * MAIN, real, MAIN, output)
    else:
        store_tile(out_ptr + (head * splits + split) * MAIN, real, MAIN, output)
        if log_sum_ptr is not None:
            tl.store(log_sum_ptr + head * splits + split, peak + tl.log2(total), real)


@triton.jit
def _merge_kernel(
    parts_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    shared_splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BEGINS_CHAIN: tl.constexpr,
) -> None:
    start_next(BEGINS_CHAIN)
    head, split, column = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_WIDTH)
    part, written = head * splits + split, split < splits
    log_sum = tl.load(log_sum_ptr + part, written)
    parts = load_tile(parts_ptr + part * WIDTH, written, WIDTH, BLOCK_WIDTH)
    if shared_ptr is not None:
        written &= (split >= shared_splits) | (tl.load(shared_ptr + head // HEADS) > 0)
    log_sum = tl.where(written, log_sum, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(tl.where(written[:, None], parts, 0.0) * weights[:, None], axis=0)
    tl.store(out_ptr + head * WIDTH + column, merged / tl.sum(weights), column < WIDTH)


class _Tiles(NamedTuple):
    heads: int
    tokens: int
    warps: int
    stages: int


def _tiles(queries: int, cache: torch.Tensor, block_main: int, gathers: bool) -> _Tiles:
    size = block_main * cache.element_size()
    if not takes_large_tiles(cache) or cache.shape[-1] > 576:
        return _Tiles(_TILE_HEADS, min(64, max(PAGE, 32768 // size)), 4, 2)
    if gathers or queries > _TILE_HEADS or block_main > 256:
        heads = min(64, block(queries))
        # A B200 has no room for a second stage of these, and with fewer tokens registers spill.
        crowded = heads == 64 and block_main > 256 and not is_hopper(cache.device)
        return _Tiles(heads, 64, 8 if heads == 64 else 4, 1 if crowded else 2)
    # Few warps seldom wait for each other, and small tiles waste least on short sequences.
    return _Tiles(_TILE_HEADS, min(32, max(PAGE, 4096 // size)), max(1, size // 256), 3)


def _splits(tiles: _Tiles, programs: int, longest: int) -> int:
    """Few sequences cannot fill the GPU, and one long program would keep it waiting."""
    filling = _WARPS_TO_FILL_GPU / (programs * min(tiles.warps, 4))
    for_few = min(filling, longest / (_LEAST_TILES * tiles.tokens))
    for_long = min(_WAVES * filling, longest / _LONG)
    return max(1, min(int(max(for_few, for_long)), _MAX_SPLITS))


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
    block_main, queries = block(value_width), heads // groups
    tiles = _tiles(queries, cache, block_main, pages.size == 1)
    each = groups * triton.cdiv(queries, tiles.heads)
    longest = pages.table.shape[1] * pages.size
    own_splits = _splits(tiles, sequences * each, longest) if log_sum is None else 1
    shared, bundles, shared_splits, shared_programs = None, None, 0, 0
    if pages.bundles is not None:  # They get half of the GPU.
        shared, bundles, most_shared = pages.bundles
        shared_splits = _splits(tiles, 2 * len(bundles) * each, most_shared)
        shared_programs = len(bundles) * each * shared_splits
    folds = own_splits == 1 and shared_splits > 0
    overlap = folds and takes_large_tiles(cache)
    splits = shared_splits + (0 if folds else own_splits)

    parts = out = query.new_empty(sequences, heads, value_width)
    if splits > 1 or folds:
        parts = query.new_empty(sequences * heads, splits, value_width, dtype=torch.float32)
        log_sum = parts.new_empty(sequences * heads, splits)

    def launch(first: int, own: int, whole: torch.Tensor | None, **options: bool) -> None:
        _attend_kernel[(first + own,)](
            *(query, cache, *pages[:2], shared, bundles if first else None, parts, log_sum, whole),
            *(scale / math.log(2), pages.table.stride(0), first, splits),
            OVERLAP=overlap,
            SHARED_SPLITS=shared_splits,
            GROUPS=groups,
            QUERIES=queries,
            MAIN=value_width,
            REST=rest,
            LATENT=latent,
            PAGE=pages.size,
            BLOCK_HEADS=tiles.heads,
            BLOCK_MAIN=block_main,
            BLOCK_REST=block(rest),
            BLOCK_TOKENS=tiles.tokens,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **options,
        )

    if folds:  # The second starts at once, and waits for the first only when it needs its results.
        launch(shared_programs, 0, None)
        launch(0, sequences * each, out, **{"launch_pdl": True} if overlap else {})
        return out
    launch(shared_programs, sequences * each * own_splits, None)
    if splits > 1:
        block_splits = triton.next_power_of_2(splits)
        _merge_kernel[(sequences * heads,)](
            *(parts, log_sum, shared, out, splits, shared_splits, heads, value_width),
            *(block_splits, block_main, chains(query)),
            num_warps=1 if block_splits * block_main <= 1024 else 4,
        )
    return out


paged_attention = Twin(_paged_attention, attend)
