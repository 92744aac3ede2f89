"""Advantage estimators. `lengths` counts the response tokens of each sample."""

from __future__ import annotations

import torch
import torch.nn.functional as F


def at_last_token(scores: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Each sample's score on its last token, and zero on the others."""
    return scores.new_zeros(int(lengths.sum())).index_copy_(0, lengths.cumsum(0) - 1, scores)


def sample_sums(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return torch.segment_reduce(values, "sum", lengths=lengths)


def _centered(values: torch.Tensor) -> torch.Tensor:
    """Each row less its mean. Equal values give exactly 0, though their own mean would round."""
    shifted = values - values[..., :1]
    return shifted - shifted.mean(dim=-1, keepdim=True)


def whiten(values: torch.Tensor) -> torch.Tensor:
    """A single value is its own mean, and so gives 0."""
    centered = _centered(values)
    return centered * torch.rsqrt(centered.var() + 1e-8) if len(values) > 1 else centered


def continuing(lengths: torch.Tensor) -> torch.Tensor:
    """1 for each token that its sample has a next one for, and else 0."""
    return 1 - at_last_token(torch.ones(len(lengths)), lengths)


def raw_advantages(
    rewards: torch.Tensor,
    values: torch.Tensor,
    goes_on: torch.Tensor,
    gamma: float,
    lam: float,
    longest: int,
) -> torch.Tensor:
    """GAE before whitening, for samples of at most `longest` tokens."""

    def ahead(x: torch.Tensor, steps: int) -> torch.Tensor:
        return F.pad(x, (0, steps))[steps:]

    advantages = rewards + gamma * goes_on * ahead(values, 1) - values
    # The recurrence a[t] += decay[t] * a[t + 1], by doubling the reach of each term.
    decay, reach = gamma * lam * goes_on, 1
    while reach < longest:
        advantages = advantages + decay * ahead(advantages, reach)
        decay, reach = decay * ahead(decay, reach), 2 * reach
    return advantages


def gae(
    rewards: torch.Tensor, values: torch.Tensor, lengths: torch.Tensor, gamma: float, lam: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Whitened advantages, and returns."""
    goes_on = continuing(lengths).to(values)
    advantages = raw_advantages(rewards, values, goes_on, gamma, lam, int(lengths.max()))
    return whiten(advantages), advantages + values


def gae_of_kept(
    rewards: torch.Tensor,
    values: torch.Tensor,
    lengths: torch.Tensor,
    gamma: float,
    lam: float,
    kept: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`gae` as if the other tokens were not there. As in verl, their rewards are lost."""
    counts = sample_sums(kept.float(), lengths).long()
    advantages, returns = torch.zeros_like(values), values.clone()
    advantages[kept], returns[kept] = gae(
        rewards[kept], values[kept], counts[counts > 0], gamma, lam
    )
    return advantages, returns


def grpo(
    rewards: torch.Tensor, lengths: torch.Tensor, group_size: int, divide_by_std: bool
) -> torch.Tensor:
    """Each sample's reward against its group's. Groups are consecutive; one alone keeps its own."""
    scores = sample_sums(rewards, lengths).view(-1, group_size)
    alone = group_size == 1
    relative = scores if alone else _centered(scores)
    if divide_by_std:
        relative = relative / ((1.0 if alone else relative.std(dim=1, keepdim=True)) + 1e-6)
    return relative.flatten().repeat_interleave(lengths)
