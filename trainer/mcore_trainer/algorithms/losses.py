"""Per-token losses. A mini-batch's loss is their sum under `token_weights`.

The weights are fixed for the whole mini-batch, so no split into ranks or micro-batches can
change the gradient.
"""

from __future__ import annotations

import torch

from ..batch import Fields
from ..config.schema import Actor, Aggregation
from .advantages import sample_sums
from .kl import kl_estimate


def token_weights(
    lengths: torch.Tensor, mode: Aggregation, scale_factor: float, kept: torch.Tensor | None = None
) -> torch.Tensor:
    """The weight of each response token of a mini-batch, under one of verl's aggregation modes.

    A token that is not `kept` gets none. As in verl, only a sequence's own mean stops counting it.
    """
    counts = lengths if kept is None else sample_sums(kept.float(), lengths).clamp(min=1)
    divisors: dict[str, torch.Tensor | float] = {
        "token-mean": lengths.sum(),
        "token-sum": 1,
        "seq-mean-token-sum": len(lengths),
        "seq-mean-token-mean": len(lengths) * counts,
        "seq-mean-token-sum-norm": len(lengths) * scale_factor,
    }
    weights = (torch.ones(len(lengths)) / divisors[mode]).repeat_interleave(lengths)
    return weights if kept is None else weights * kept


def policy_terms(
    log_probs: torch.Tensor, entropy: torch.Tensor, fields: Fields, config: Actor
) -> Fields:
    """The actor's `loss`, and its parts and diagnostics under verl's metric names.

    A batch with no `old_log_probs` is on-policy: these log-probs are the old ones.
    """
    advantages = fields["advantages"]
    log_ratio = (log_probs - fields.get("old_log_probs", log_probs.detach())).clamp(-20, 20)
    ratio = log_ratio.exp()
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    high = config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high
    plain = -advantages * ratio
    clipped = torch.maximum(plain, -advantages * ratio.clamp(1 - low, 1 + high))
    ceiling = -advantages * config.clip_ratio_c
    capped = (advantages < 0) & (clipped > ceiling)
    loss = torch.where(capped, ceiling, clipped)
    if "rollout_is_weights" in fields:
        loss = loss * fields["rollout_is_weights"]
    terms = {
        "pg_loss": loss,
        "pg_clipfrac": clipped > plain,
        "pg_clipfrac_lower": capped,
        "ppo_kl": -log_ratio,
        "entropy_loss": entropy,
    }
    if config.entropy_coeff:
        loss = loss - config.entropy_coeff * entropy
    if config.use_kl_loss:
        terms["kl_loss"] = kl_estimate(log_probs, fields["ref_log_probs"], config.kl_loss_type)
        loss = loss + config.kl_loss_coef * terms["kl_loss"]
    return {"loss": loss, **terms}


def value_terms(predicted: torch.Tensor, fields: Fields, clip_range: float) -> Fields:
    """The critic's `loss`, and its diagnostics under verl's metric names."""
    old, returns = fields["values"], fields["returns"]
    plain = (predicted - returns).square()
    clipped = (predicted.clamp(old - clip_range, old + clip_range) - returns).square()
    loss = torch.maximum(plain, clipped) / 2
    return {"loss": loss, "vf_loss": loss, "vf_clipfrac": clipped > plain, "vpred_mean": predicted}
