"""mcore's RoPE, under one signature."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.models.common.embeddings import rope_utils

from .parallel import process_groups
from .probes import takes


def apply_rotary_pos_emb(
    x: torch.Tensor,
    angles: torch.Tensor,
    config: Any,
    cu_seqlens: torch.Tensor | None = None,
    *,
    max_seqlen: int | None = None,
    **options: Any,
) -> torch.Tensor:
    """`angles` has a row for each position in a sequence, unless it is longer than `max_seqlen`."""
    stock = rope_utils.apply_rotary_pos_emb
    if takes(stock, "max_seqlen"):
        options["max_seqlen"] = max_seqlen or len(angles)
    if takes(stock, "cp_group"):
        options.setdefault("cp_group", process_groups().cp)
    return stock(x, angles, config, cu_seqlens=cu_seqlens, **options)
