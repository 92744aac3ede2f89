"""Log-probs and entropy fused with the output layer, a chunk of the vocabulary at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..collectives import joined, summed
from .logits import logit_grads, part_stats
from .matmul import matmul_fp32

_CHUNK_LOGITS = {"cuda": 2**29, "cpu": 2**24}
_TILE = 256


def _chunks(hidden: torch.Tensor, weight: torch.Tensor) -> Iterator[slice]:
    size = max(1, _CHUNK_LOGITS[hidden.device.type] // max(len(hidden), 1) // _TILE) * _TILE
    return (slice(start, start + size) for start in range(0, len(weight), size))


def _merged(stats: torch.Tensor, temperature: float) -> torch.Tensor:
    """`part_stats` as those of a single part."""
    picked, entropy, peaks, log_totals = stats
    log_weights = log_totals + (peaks - (peak := peaks.amax(dim=0))) / temperature
    log_shares = log_weights - (log_total := log_weights.logsumexp(dim=0))
    entropy = (log_shares.exp() * (entropy - log_shares)).sum(dim=0)
    return torch.stack([picked.sum(dim=0), entropy, peak, log_total])[:, None]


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
        hidden, weight = hidden.contiguous(), weight.contiguous()
        chunks = _chunks(hidden, weight)
        parts = [part_stats(hidden, weight[x], targets - x.start, temperature) for x in chunks]
        stats = _merged(torch.cat(parts, dim=1), temperature)
        if group is not None:
            stats = _merged(joined(stats, group, dim=1), temperature)
        picked, entropy, peak, log_total = stats = stats[:, 0]
        ctx.save_for_backward(hidden, weight, targets, stats[1:])
        ctx.temperature, ctx.group = temperature, group
        return torch.stack([(picked - peak) / temperature - log_total, entropy])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, targets, stats = ctx.saved_tensors
        rest = ctx.temperature, torch.cat([grads, stats])
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for chunk in _chunks(hidden, weight):
            of_logits = logit_grads(hidden, weight[chunk], targets - chunk.start, *rest)
            matmul_fp32(of_logits, weight[chunk], add_to=of_hidden)
            if of_weight is not None:
                torch.mm(of_logits.T, hidden, out=of_weight[chunk])
            del of_logits  # Before the next chunk's are made.
        of_hidden = of_hidden.to(hidden.dtype)
        if ctx.group is not None:
            summed(of_hidden, ctx.group)
        return of_hidden, of_weight, None, None, None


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
    return both[0], both[1]
