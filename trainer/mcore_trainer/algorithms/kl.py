"""Estimators of the KL divergence from the reference policy, and its coefficient in the reward."""

from __future__ import annotations

import torch

from ..config.schema import KLControl


def kl_estimate(log_probs: torch.Tensor, reference: torch.Tensor, kind: str) -> torch.Tensor:
    """One estimate per token. A `+` after the kind keeps its value but takes k2's gradient."""
    gap = log_probs - reference
    k2 = gap.square() / 2
    match kind.removesuffix("+"):
        case "kl" | "k1":
            estimate = gap
        case "abs":
            estimate = gap.abs()
        case "mse" | "k2":
            estimate = k2
        case "low_var_kl" | "k3":
            bounded = gap.clamp(-20, 20)
            estimate = (torch.exp(-bounded) + bounded - 1).clamp(-10, 10)
        case _:
            raise ValueError(f"Unknown KL estimator: {kind}")
    return estimate.detach() + (k2 - k2.detach()) if kind.endswith("+") else estimate


def next_kl_coefficient(current: float, kl: float, samples: int, control: KLControl) -> float:
    """The coefficient after a batch of `samples` whose mean KL was `kl`."""
    if control.type == "fixed":
        return current
    error = min(max(kl / control.target_kl - 1, -0.2), 0.2)
    return current * (1 + error * samples / control.horizon)
