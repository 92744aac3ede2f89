"""Corrects for the gap between sampler and learner. `gap` is old minus rollout log-probs."""

from __future__ import annotations

import torch

from ..batch import Fields
from ..config.correction import Criterion, bounds
from ..config.schema import Correction
from .advantages import sample_sums


def correct(gap: torch.Tensor, lengths: torch.Tensor, config: Correction) -> Fields:
    """`rollout_is_weights` and `kept`, each if the config asks for it."""
    fields = {}
    if config.rollout_is:
        fields["rollout_is_weights"] = _importance_weights(gap, lengths, config)
    if config.criteria:
        fields["kept"] = torch.stack([_meets(gap, lengths, x) for x in config.criteria]).all(dim=0)
    return fields


def _importance_weights(
    gap: torch.Tensor, lengths: torch.Tensor, config: Correction
) -> torch.Tensor:
    whole = config.rollout_is == "sequence"
    weights = (sample_sums(gap, lengths) if whole else gap).clamp(-20, 20).exp()
    low, high = bounds(config.rollout_is_threshold)
    if low is None:
        weights = weights.clamp(max=high)
    else:
        weights = weights * ((low <= weights) & (weights <= high))
    if config.rollout_is_batch_normalize and weights.mean() > 1e-8:
        weights = weights / weights.mean()
    return weights.repeat_interleave(lengths) if whole else weights


def _meets(gap: torch.Tensor, lengths: torch.Tensor, criterion: Criterion) -> torch.Tensor:
    gap = gap.clamp(-20, 20)
    estimate = {"k1": -gap, "k2": gap.square() / 2, "k3": gap.exp() - 1 - gap}[criterion.estimator]
    if criterion.level != "token":
        pooled = torch.segment_reduce(
            estimate, criterion.level.removeprefix("seq_"), lengths=lengths
        )
        estimate = pooled.repeat_interleave(lengths)
    return (criterion.low <= estimate) & (estimate <= criterion.high)
