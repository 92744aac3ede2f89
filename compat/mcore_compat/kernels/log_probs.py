"""Log-probs and entropy fused with the output layer: logits exist for one chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from ..collectives import joined, summed
from .matmul import matmul_fp32
from .twin import Twin

_CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**24}
_BLOCK = 4096


def _row_stats(logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
    """`[rows, 3]`: the target's log-prob, the entropy, and the log of the softmax's denominator."""
    log_sum = (logits / temperature).logsumexp(dim=1, keepdim=True)
    log_probs = logits / temperature - log_sum
    entropy = -(log_probs.exp() * log_probs).sum(dim=1, keepdim=True)
    return torch.cat([log_probs.gather(1, targets[:, None]), entropy, log_sum], dim=1)


@triton.jit
def _row_stats_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCABULARY
    peak = tl.load(logits_ptr) * inverse_temperature
    total = tl.zeros([BLOCK], tl.float32)
    moment = tl.zeros([BLOCK], tl.float32)  # The sum of weight * (scaled logit - peak).
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        scaled = tl.load(logits_ptr + column, column < VOCABULARY, -1e30) * inverse_temperature
        shift = tl.minimum(peak - tl.max(scaled), 0.0)
        peak -= shift
        weights = tl.exp(scaled - peak)
        moment = (moment + shift * total) * tl.exp(shift) + weights * (scaled - peak)
        total = total * tl.exp(shift) + weights
    denominator = tl.sum(total)
    target = tl.load(logits_ptr + tl.load(targets_ptr + row)) * inverse_temperature
    tl.store(stats_ptr + 3 * row, target - peak - tl.log(denominator))
    tl.store(stats_ptr + 3 * row + 1, tl.log(denominator) - tl.sum(moment) / denominator)
    tl.store(stats_ptr + 3 * row + 2, peak + tl.log(denominator))


def _row_stats_triton(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float
) -> torch.Tensor:
    rows, vocabulary = logits.shape
    stats = logits.new_empty(rows, 3)
    _row_stats_kernel[(rows,)](
        logits, targets, stats, 1 / temperature, vocabulary, _BLOCK, num_warps=8
    )
    return stats


row_stats = Twin(_row_stats, _row_stats_triton)


def _logit_grads(
    logits: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
    stats: torch.Tensor,
    grads: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The gradient of the logits, from `[rows, 2]` gradients of the log-prob and the entropy."""
    log_probs = logits / temperature - stats[:, 2:]
    result = -log_probs.exp() * (grads[:, :1] + grads[:, 1:] * (log_probs + stats[:, 1:2]))
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return ((result + is_target * grads[:, :1]) / temperature).to(dtype)


@triton.jit
def _logit_grads_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grads_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row * VOCABULARY + column, column < VOCABULARY, -1e30)
    entropy, log_sum = tl.load(stats_ptr + 3 * row + 1), tl.load(stats_ptr + 3 * row + 2)
    of_log_prob, of_entropy = tl.load(grads_ptr + 2 * row), tl.load(grads_ptr + 2 * row + 1)
    log_probs = logits * inverse_temperature - log_sum
    result = tl.where(column == tl.load(targets_ptr + row), of_log_prob, 0.0)
    result -= tl.exp(log_probs) * (of_log_prob + of_entropy * (log_probs + entropy))
    tl.store(out_ptr + row * VOCABULARY + column, result * inverse_temperature, column < VOCABULARY)


def _logit_grads_triton(
    logits: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
    stats: torch.Tensor,
    grads: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows, vocabulary = logits.shape
    out = torch.empty_like(logits, dtype=dtype)
    _logit_grads_kernel[rows, triton.cdiv(vocabulary, _BLOCK)](
        logits, targets, stats, grads, out, 1 / temperature, vocabulary, _BLOCK, num_warps=8
    )
    return out


logit_grads = Twin(_logit_grads, _logit_grads_triton)


def _chunks(hidden: torch.Tensor, weight: torch.Tensor) -> Iterator[slice]:
    size = max(1, _CHUNK_LOGITS[hidden.device.type] // len(weight) // 128) * 128
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _over_ranks(stats: torch.Tensor, here: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """`row_stats` of the whole vocabulary, from those of each rank's part."""
    _, _, log_sum = own = stats.T
    whole = joined(log_sum[None], group).logsumexp(dim=0)
    log_share = log_sum - whole
    terms = torch.stack([(own[0] + log_share) * here, log_share.exp() * (own[1] - log_share)])
    return torch.stack([*summed(terms, group), whole], dim=1)


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        temperature: float,
        group: dist.ProcessGroup | None,
    ) -> torch.Tensor:
        stats = hidden.new_empty(len(hidden), 3, dtype=torch.float32)
        nearest = targets.clamp(0, len(weight) - 1)
        for rows in _chunks(hidden, weight):
            stats[rows] = row_stats(matmul_fp32(hidden[rows], weight.T), nearest[rows], temperature)
        if group is not None:
            stats = _over_ranks(stats, nearest == targets, group)
        ctx.save_for_backward(hidden, weight, targets, stats)
        ctx.temperature, ctx.group = temperature, group
        return stats[:, :2].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, targets, stats = ctx.saved_tensors
        grads = grads.contiguous()
        of_hidden = torch.empty_like(hidden)
        of_weight = torch.zeros_like(weight, dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            rest = targets[rows], ctx.temperature, stats[rows], grads[rows], hidden.dtype
            of_logits = logit_grads(matmul_fp32(hidden[rows], weight.T), *rest)
            torch.mm(of_logits, weight, out=of_hidden[rows])
            matmul_fp32(of_logits.T, hidden[rows], add_to=of_weight)
            del of_logits  # Before the next chunk's are made.
        if ctx.group is not None:
            summed(of_hidden, ctx.group)
        return of_hidden, of_weight.to(weight.dtype), None, None, None


def token_log_probs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    temperature: float = 1.0,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_size: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's log-prob, and the entropy, under softmax(hidden @ weight.T / temperature).

    `hidden` is `[tokens, width]` and `weight` the `[vocabulary, width]` output layer, or this
    rank's rows of it in a tensor-parallel `group`. Rows from `vocab_size` on are padding. Both
    results are fp32 and differentiable.
    """
    if not temperature > 0:
        raise ValueError(f"The temperature must be positive, not {temperature}.")
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    first, vocab_size = rank * len(weight), vocab_size or ranks * len(weight)
    if vocab_size <= (ranks - 1) * len(weight):
        raise ValueError(f"A vocabulary of {vocab_size} leaves the last rank only padding.")
    if first + len(weight) > vocab_size:
        weight = weight[: vocab_size - first]
    in_range = ((targets >= 0) & (targets < vocab_size)).all()
    torch._assert_async(in_range, "a target is outside the vocabulary")
    both = _TokenLogProbs.apply(
        hidden, weight, targets - first, temperature, group if ranks > 1 else None
    )
    return both[:, 0], both[:, 1]
