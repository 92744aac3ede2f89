"""Products with the output layer whose fp32 logits never leave the chip.

`weight` may be any rows of that layer, and `targets` count from the first of them.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from .hardware import takes_large_tiles
from .matmul import matmul_fp32
from .tiles import LOG2_E, dot
from .twin import Twin

# Rows, columns, depth, warps and stages.
_TILES, _SMALL_TILES = (128, 256, 64, 8, 3), (128, 128, 32, 8, 3)


def _is_target(weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(weight), device=weight.device) == targets[:, None]


def _part_stats(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, temperature: float
) -> torch.Tensor:
    """`[4, parts, tokens]`, for any split of the weight's rows: the target's logit or 0, and of a
    softmax over that part alone the entropy, the peak logit, and the peak's negated log-prob.

    Logits are scaled only as distances from the peak, so a low temperature amplifies no rounding.
    """
    logits = matmul_fp32(hidden, weight.T)
    peak = logits.amax(dim=1)
    log_probs = ((logits - peak[:, None]) / temperature).log_softmax(dim=1)
    picked = logits.where(_is_target(weight, targets), 0).sum(dim=1)
    entropy = -(log_probs.exp() * log_probs).sum(dim=1)
    return torch.stack([picked, entropy, peak, -log_probs.amax(dim=1)])[:, None]


def _logit_grads(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
    terms: torch.Tensor,
) -> torch.Tensor:
    """`terms` is `[5, tokens]`: the gradients of the log-prob and the entropy, and then the last
    three `part_stats` of the whole vocabulary."""
    of_log_prob, of_entropy, entropy, peak, log_total = terms[..., None]
    log_probs = (matmul_fp32(hidden, weight.T) - peak) / temperature - log_total
    result = -log_probs.exp() * (of_log_prob + of_entropy * (log_probs + entropy))
    return ((result + _is_target(weight, targets) * of_log_prob) / temperature).to(hidden.dtype)


@triton.jit(do_not_specialize=["rows"])
def _logits_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of logits: to its gradient if `terms` are given, and else to one part's stats."""
    across, parts = tl.cdiv(rows, BLOCK_M), tl.cdiv(columns, BLOCK_N)
    band, part = tl.swizzle2d(
        tl.program_id(0) // parts, tl.program_id(0) % parts, across, parts, 16
    )
    row, lane = band * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    real, column, k = row < rows, part * BLOCK_N + lane, tl.arange(0, BLOCK_K)
    target = (tl.load(targets_ptr + row, real, -1) - part * BLOCK_N).to(tl.int32)
    if terms_ptr is not None:
        of_log_prob = tl.load(terms_ptr + row, real, 0.0) * inverse_temperature
        of_entropy = tl.load(terms_ptr + rows + row, real, 0.0) * inverse_temperature
        entropy = tl.load(terms_ptr + 2 * rows + row, real, 0.0)
        peak = tl.load(terms_ptr + 3 * rows + row, real, 0.0)
        log_total = tl.load(terms_ptr + 4 * rows + row, real, 0.0)
    logits = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    hidden = hidden_ptr + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * WIDTH + k
    weight = weight_ptr + tl.minimum(column, columns - 1).to(tl.int64) * WIDTH + k[:, None]
    for start in range(0, WIDTH, BLOCK_K):
        inside = (start + k < WIDTH) | (WIDTH % BLOCK_K == 0)
        left = tl.load(hidden + start, inside[None, :], 0.0)
        logits = dot(left, tl.load(weight + start, inside[:, None], 0.0), logits)
    factor = inverse_temperature * LOG2_E
    if terms_ptr is not None:
        bits = (logits - peak[:, None]) * factor - (log_total * LOG2_E)[:, None]
        slope = (of_entropy / LOG2_E)[:, None] * bits + (of_log_prob + of_entropy * entropy)[
            :, None
        ]
        grads = tl.where(lane == target[:, None], of_log_prob[:, None], 0.0) - tl.exp2(bits) * slope
        out = out_ptr + row.to(tl.int64)[:, None] * columns + column
        tl.store(out, grads, real[:, None] & (column < columns))
    else:
        if (part + 1) * BLOCK_N > columns:
            logits = tl.where(column < columns, logits, -1e20)
            target = tl.where(part * BLOCK_N + target < columns, target, -1)
        picked = tl.sum(tl.where(lane == target[:, None], logits, 0.0), axis=1)
        peak = tl.max(logits, axis=1)
        bits = (logits - peak[:, None]) * factor
        weights = tl.exp2(bits)
        total, moment = tl.sum(weights, axis=1), tl.sum(weights * bits, axis=1)
        out = out_ptr + part * rows + row
        tl.store(out, picked, real)
        tl.store(out + parts * rows, (tl.log2(total) - moment / total) / LOG2_E, real)
        tl.store(out + 2 * parts * rows, peak, real)
        tl.store(out + 3 * parts * rows, tl.log(total), real)


def _launch(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
    terms: torch.Tensor | None = None,
) -> torch.Tensor:
    (rows, width), columns = hidden.shape, len(weight)
    tiles = _TILES if takes_large_tiles(hidden) else _SMALL_TILES
    parts = triton.cdiv(columns, tiles[1])
    if terms is None:
        out = hidden.new_empty(4, parts, rows, dtype=torch.float32)
    else:
        out = hidden.new_empty(rows, columns)
    _logits_kernel[(triton.cdiv(rows, tiles[0]) * parts,)](
        *(hidden, weight, targets, terms, out, 1 / temperature, rows, columns, width, *tiles[:3]),
        num_warps=tiles[3],
        num_stages=tiles[4],
    )
    return out


part_stats = Twin(_part_stats, _launch)
logit_grads = Twin(_logit_grads, _launch)
