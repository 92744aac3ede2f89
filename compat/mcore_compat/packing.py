"""Packed sequences: many sequences end to end in one row, with no padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import get_attr_wrapped_model

from .fp8 import TOKEN_MULTIPLE


@dataclass(frozen=True)
class Pack:
    """The tokens of a pack, their positions within their own sequences, and mcore's boundaries."""

    tokens: torch.Tensor
    positions: torch.Tensor
    params: PackedSeqParams

    @classmethod
    def of(cls, tokens: torch.Tensor, lengths: Sequence[int], device: torch.device | str) -> Pack:
        """Pack 1-D `tokens`, which hold sequences of these `lengths` one after another."""
        if not lengths or min(lengths) < 1 or tokens.shape != (sum(lengths),):
            raise ValueError(
                f"Tokens of shape {tuple(tokens.shape)} do not split into non-empty sequences "
                f"of lengths {list(lengths)}."
            )
        starts = torch.tensor([0, *accumulate(lengths)])
        positions = torch.arange(len(tokens)) - starts[:-1].repeat_interleave(starts.diff())
        boundaries = starts.to(device, torch.int32, non_blocking=True)
        params = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=boundaries,
            cu_seqlens_kv=boundaries,
            max_seqlen_q=max(lengths),
            max_seqlen_kv=max(lengths),
        )
        return cls(tokens.to(device), positions.to(device, non_blocking=True), params)

    def aligned(self, multiple: int) -> Pack:
        """With one more sequence at the end, if the token count needs it to be a multiple."""
        if not (extra := -len(self.tokens) % multiple):
            return self
        tokens = F.pad(self.tokens, (0, extra))
        return self.of(tokens, [*self.params.cu_seqlens_q.diff().tolist(), extra], tokens.device)


def hidden_states(model: torch.nn.Module, pack: Pack) -> torch.Tensor:
    """Run a `GPTModel`, wrapped or not, up to its output layer. Returns `[tokens, hidden]`."""
    gpt = get_attr_wrapped_model(model, "post_process", return_model_obj=True)
    count = len(pack.tokens)
    if gpt.config.fp8:
        pack = pack.aligned(TOKEN_MULTIPLE)
    # The decoder keeps a flag of its own, so the final norm still runs.
    post_process, gpt.post_process = gpt.post_process, False
    try:
        hidden = model(pack.tokens[None], pack.positions[None], None, packed_seq_params=pack.params)
    finally:
        gpt.post_process = post_process
    return hidden.squeeze(1) if len(pack.tokens) == count else hidden[:count, 0]
