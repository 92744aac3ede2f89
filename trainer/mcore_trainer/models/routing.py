"""The choice of experts, shared by the learner and the sampler.

mcore's own rule equals DeepSeek's only for some settings: it ranks a group by its best
`topk // group_topk` scores where DeepSeek takes two, and it normalises exactly when `topk > 1`.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.router import TopKRouter


class Router(TopKRouter):
    """mcore's router, with its weights, under DeepSeek's rule if it has a bias, else Qwen's."""

    hf: Any

    @classmethod
    def adopt(cls, router: TopKRouter, hf: Any) -> None:
        """Convert a built router. Older releases have no slot for one in the layer spec."""
        router.__class__, router.hf = cls, hf

    def gating(self, x: torch.Tensor) -> torch.Tensor:
        """In true fp32: where Transformer Engine is installed, mcore's rounds to TF32."""
        return F.linear(x.float(), self.weight.float())

    def choose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`[tokens, top-k]` experts and their gates, with no host synchronisation."""
        if self.expert_bias is None:
            gates, chosen = logits.softmax(dim=1).topk(self.hf.num_experts_per_tok)
            normalized = getattr(self.hf, "norm_topk_prob", True)
            return chosen, gates / gates.sum(dim=1, keepdim=True) if normalized else gates
        hf, scores = self.hf, logits.sigmoid()
        ranks = scores.detach() + self.expert_bias
        if hf.n_group and hf.topk_group < hf.n_group:
            groups = ranks.unflatten(1, (hf.n_group, -1))
            strength = groups.topk(2).values.sum(dim=-1)
            closed = torch.full_like(strength, -torch.inf)
            closed.scatter_(1, strength.topk(hf.topk_group).indices, 0.0)
            ranks = (groups + closed[..., None]).flatten(1)
        chosen = ranks.topk(hf.num_experts_per_tok).indices
        gates = scores.gather(1, chosen)
        if hf.norm_topk_prob:
            gates = gates / (gates.sum(dim=1, keepdim=True) + 1e-20)
        return chosen, gates * hf.routed_scaling_factor

    def routing(self, logits: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        logits = logits.flatten(0, -2)
        chosen, gates = self.choose(logits)
        taken = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        return torch.zeros_like(logits).scatter(1, chosen, gates), taken
