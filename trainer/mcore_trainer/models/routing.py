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
    replay: torch.Tensor | None = None

    @classmethod
    def adopt(cls, layer: Any, hf: Any) -> None:
        """Convert a built layer's router. Older releases have no slot for one in the layer spec."""
        router = layer.mlp.router
        router.__class__, router.hf = cls, hf
        number = sum(layer.config.moe_layer_freq[: layer.layer_number - 1])

        # The routes travel with the pack, so a layer that is recomputed later finds its own.
        def look_up(_: object, __: object, kwargs: dict[str, Any]) -> None:
            routes = getattr(kwargs.get("packed_seq_params"), "routes", None)
            router.replay = None if routes is None else routes[:, number].long()

        layer.register_forward_pre_hook(look_up, with_kwargs=True)

    def gating(self, x: torch.Tensor) -> torch.Tensor:
        """In true fp32: where Transformer Engine is installed, mcore's rounds to TF32."""
        return F.linear(x.float(), self.weight.float())

    def choose(
        self, logits: torch.Tensor, chosen: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`[tokens, top-k]` experts, unless given, and their gates. No host synchronisation."""
        hf, biased = self.hf, self.expert_bias is not None
        scores = logits.sigmoid() if biased else logits.softmax(dim=1)
        if chosen is None:
            ranks = self._biased(scores.detach()) if biased else scores.detach()
            chosen = ranks.topk(hf.num_experts_per_tok).indices
        gates = scores.gather(1, chosen)
        if getattr(hf, "norm_topk_prob", True):
            gates = gates / gates.sum(dim=1, keepdim=True).clamp(min=1e-20)
        return chosen, gates * hf.routed_scaling_factor if biased else gates

    def _biased(self, scores: torch.Tensor) -> torch.Tensor:
        hf, ranks = self.hf, scores + self.expert_bias
        if not hf.n_group or hf.topk_group >= hf.n_group:
            return ranks
        groups = ranks.unflatten(1, (hf.n_group, -1))
        strength = groups.topk(2).values.sum(dim=-1)
        closed = torch.full_like(strength, -torch.inf)
        closed.scatter_(1, strength.topk(hf.topk_group).indices, 0.0)
        return (groups + closed[..., None]).flatten(1)

    def routing(self, logits: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        logits = logits.flatten(0, -2)
        chosen, gates = self.choose(logits, self.replay)
        taken = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        return torch.zeros_like(logits).scatter(1, chosen, gates), taken
