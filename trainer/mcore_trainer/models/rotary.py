"""RoPE with the checkpoint's own frequencies.

mcore fixes Llama 3's scaling constants, and reads YaRN's differently from release to release.
"""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def frequencies(hf: Any, width: int) -> tuple[torch.Tensor, float]:
    """The inverse frequencies, and the factor on every cosine and sine."""
    rope = hf.rope_parameters
    if rope["rope_type"] == "default":
        width = int(width * rope.get("partial_rotary_factor", 1.0))
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf)


def scale_rotated(attention: Any, rotated: int, factor: float) -> None:
    """Put the factor on the first `rotated` channels of each normalised query and key."""

    def scale(module: object, inputs: object, heads: torch.Tensor) -> torch.Tensor:
        return torch.cat([heads[..., :rotated] * factor, heads[..., rotated:]], dim=-1)

    for norm in (attention.q_layernorm, attention.k_layernorm):
        norm.register_forward_hook(scale)


class Rotary(RotaryEmbedding):
    """Stands in for mcore's table of angles. MLA's callers expect the `factor` beside it."""

    def __init__(self, inv_freq: torch.Tensor, factor: float | None) -> None:
        torch.nn.Module.__init__(self)  # The base class would only compute other frequencies.
        self.inv_freq = inv_freq
        self.factor = factor

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        """`[positions, width / 2]`, in fp32."""
        return positions[:, None] * self.inv_freq

    def forward(self, max_seq_len: int, offset: int = 0, *args: Any, **kwargs: Any) -> Any:
        positions = torch.arange(offset, offset + max_seq_len, device=self.inv_freq.device)
        table = self.angles(positions).repeat(1, 2)[:, None, None]
        return table if self.factor is None else (table, self.factor)
