"""A Gated DeltaNet layer in decoding. Each sequence has a state, whatever its length."""

from __future__ import annotations

from typing import Any

import torch

from mcore_compat import gdn_variant
from mcore_compat.kernels.gdn.decoding import Gates, Runs, convolve, recur, recur_long
from mcore_compat.kernels.linear import linear

from ..models.names import Weights
from .blocks import Prompts

_LONG = 1024  # From this length on, walking a prompt token by token is the slower way.


class GDN:
    def __init__(self, weights: Weights, config: Any) -> None:
        self._inward = [x for name, x in weights.items() if name.startswith("in_proj")]
        self._taps = weights["conv1d.weight"].squeeze(1)
        self._outward = weights["out_proj.weight"]
        ranks = config.tensor_model_parallel_size
        self._gates = Gates(
            a_log=weights["A_log"],
            dt_bias=weights["dt_bias"],
            norm=weights["out_norm.weight"],
            eps=config.layernorm_epsilon,
            key_heads=config.linear_num_key_heads // ranks,
            per_channel=gdn_variant(config) == "gdn2",
        )
        widths = config.linear_key_head_dim, config.linear_value_head_dim
        self.state_rows = [
            (tuple(self._taps.T.shape), self._taps.dtype),
            ((config.linear_num_value_heads // ranks, *widths), torch.float32),
        ]

    def __call__(
        self, x: torch.Tensor, ring: torch.Tensor, states: torch.Tensor, runs: Runs, context: object
    ) -> torch.Tensor:
        parts = [linear(x, weight) for weight in self._inward]
        projected = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        qkv = convolve(projected, self._taps, ring, runs)
        advance = (
            recur_long if isinstance(context, Prompts) and context.max_length >= _LONG else recur
        )
        return linear(advance(qkv, projected, self._gates, states, runs), self._outward)
