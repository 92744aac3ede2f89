"""Packed sequences: many sequences end to end in one row, with no padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.utils import get_attr_wrapped_model

from .context_parallel import token_owners
from .fp8 import TOKEN_MULTIPLE
from .parallel import process_groups
from .transfers import sent


@dataclass(frozen=True)
class Pack:
    """The tokens of a pack, their positions within their own sequences, and mcore's boundaries."""

    tokens: torch.Tensor
    positions: torch.Tensor
    params: PackedSeqParams
    origins: torch.Tensor | None = None
    """In a `share`: each token's place in the whole pack, or -1 for padding. On the CPU."""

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
        boundaries = sent(starts.int(), device)
        params = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=boundaries,
            cu_seqlens_kv=boundaries,
            max_seqlen_q=max(lengths),
            max_seqlen_kv=max(lengths),
        )
        return cls(sent(tokens, device), sent(positions, device), params)

    @classmethod
    def share(
        cls, tokens: torch.Tensor, lengths: Sequence[int], device: torch.device | str, config: Any
    ) -> Pack:
        """This context-parallel rank's tokens of a pack, padded as the config's layout needs."""
        group = process_groups().cp
        ranks, pieces = group.size(), 2 * group.size() if group.size() > 1 else 1
        padded = [length + -length % pieces for length in lengths]
        if extra := -sum(padded) % math.lcm(pieces, ranks * _token_multiple(config)):
            padded.append(extra)
        whole = cls.of(torch.zeros(sum(padded), dtype=torch.long), padded, "cpu")
        real_lengths = torch.tensor([*lengths, 0][: len(padded)])
        real = whole.positions < real_lengths.repeat_interleave(torch.tensor(padded))
        whole.tokens[real] = tokens
        origins = (real.cumsum(0) - 1).where(real, -1)
        own: torch.Tensor | slice = slice(None)
        if ranks > 1:
            own = token_owners(whole.params.cu_seqlens_q, len(real), ranks) == group.rank()
        boundaries = sent(whole.params.cu_seqlens_q, device)
        fields = ["cu_seqlens_q", "cu_seqlens_kv"]
        fields += [f"{x}_padded" for x in fields if ranks > 1]  # Transformer Engine asks for them.
        params = replace(whole.params, **dict.fromkeys(fields, boundaries))
        tokens, positions = (sent(x[own], device) for x in (whole.tokens, whole.positions))
        return cls(tokens, positions, params, origins[own])

    def aligned(self, multiple: int) -> Pack:
        """With one more sequence at the end, if the token count needs it to be a multiple."""
        if not (extra := -len(self.tokens) % multiple):
            return self
        tokens = F.pad(self.tokens, (0, extra))
        return self.of(tokens, [*self.params.cu_seqlens_q.diff().tolist(), extra], tokens.device)


def _token_multiple(config: Any) -> int:
    """What the tokens on each context-parallel rank must come to."""
    ranks = config.tensor_model_parallel_size if config.sequence_parallel else 1
    return ranks * (TOKEN_MULTIPLE if config.fp8 else 1)


def hidden_states(model: torch.nn.Module, pack: Pack) -> torch.Tensor:
    """Run a `GPTModel`, wrapped or not, up to its output layer. Returns `[tokens, hidden]`.

    All tensor-parallel ranks get every row. An earlier pipeline stage returns the next one's input.
    """
    gpt = get_attr_wrapped_model(model, "post_process", return_model_obj=True)
    if gpt.config.context_parallel_size > 1 and pack.origins is None:
        raise ValueError("Under context parallelism, the pack must come from Pack.share.")
    count = len(pack.tokens)
    pack = pack.aligned(_token_multiple(gpt.config))
    # The decoder keeps a flag of its own, so the final norm still runs.
    post_process, gpt.post_process = gpt.post_process, False
    try:
        hidden = model(pack.tokens[None], pack.positions[None], None, packed_seq_params=pack.params)
    finally:
        gpt.post_process = post_process
    if not gpt.decoder.post_process:
        return hidden
    if gpt.config.sequence_parallel:
        hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
    return hidden.squeeze(1) if len(pack.tokens) == count else hidden[:count, 0]
