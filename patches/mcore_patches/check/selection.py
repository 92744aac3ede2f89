"""A DSA indexer whose choice is known beforehand.

With random weights, rounding to bf16 would swap keys near the cut, and no reference could follow.
So the input marks two groups of exactly top-k keys, and each query asks for one of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

_GROUP, _WISH, _ONE = range(3)  # Channels of the input. A group or a wish is 1 or -1.
_SLOW = 63  # Of an indexer head's channels, one that RoPE hardly turns in any release's layout.


@torch.no_grad()
def plant(layer: Any, x: torch.Tensor, lengths: Sequence[int]) -> None:
    """Writes the marks into `x`, and the weights that read them into the layer."""
    indexer, top_k = layer.core_attention.indexer, layer.config.dsa_indexer_topk
    for weight in indexer.parameters():
        weight.zero_()
    indexer.k_norm.weight.fill_(1)
    indexer.linear_wk.weight[_SLOW, _GROUP] = 1
    layer.linear_q_down_proj.weight[0].zero_()[_WISH] = 1
    indexer.linear_wq_b.weight[_SLOW :: layer.config.dsa_indexer_head_dim, 0] = 1
    indexer.linear_weights_proj.weight[:, _ONE] = 1
    spread = top_k + top_k // 4
    for sequence in x.split(list(lengths)):
        second = top_k + torch.randperm(spread)[:top_k]
        sequence[:, _GROUP] = 0
        sequence[:top_k, _GROUP] = 1
        sequence[second[second < len(sequence)], _GROUP] = -1
        sequence[:, _WISH] = torch.randint(2, [len(sequence)]) * 2 - 1
        sequence[: top_k + spread, _WISH] = 1  # These cannot yet see all of the second group.
        sequence[:, _ONE] = 1


def chosen(sequence: torch.Tensor) -> torch.Tensor:
    """`[query, key]`: the pairs that the indexer must choose, before the causal mask."""
    return sequence[:, _WISH, None] == sequence[:, _GROUP]
