"""The tokens of one attention call, packed or batched, as rows of sequences laid end to end."""

from __future__ import annotations

from typing import Any

import torch


def is_packed(params: Any) -> bool:
    return params is not None and params.qkv_format == "thd"


def padded_boundaries(params: Any) -> torch.Tensor:
    """Where the sequences of a pack start, alignment padding included."""
    padded = params.cu_seqlens_q_padded
    return params.cu_seqlens_q if padded is None else padded


def longest_sequence(params: Any, length: int) -> int:
    """A bound on the real tokens of any sequence, which needs no look at the device."""
    return int(params.max_seqlen_q or length) if is_packed(params) else length


def real_tokens(params: Any, tokens: int) -> torch.Tensor | None:
    """Which rows of a pack are not alignment padding. None if it has none."""
    if not is_packed(params) or (padded := padded_boundaries(params)) is params.cu_seqlens_q:
        return None
    rows = torch.arange(tokens, device=padded.device, dtype=padded.dtype)
    ends = padded[:-1] + params.cu_seqlens_q.diff()
    return rows < ends[torch.searchsorted(padded[1:-1], rows, right=True)]


def to_rows(x: torch.Tensor) -> torch.Tensor:
    """`[length, batch, ...]` to `[tokens, ...]`."""
    return x.transpose(0, 1).flatten(0, 1)


def from_rows(x: torch.Tensor, batch: int) -> torch.Tensor:
    return x.unflatten(0, (batch, -1)).transpose(0, 1).contiguous()


class Rows:
    """For mcore's query: `[length, batch, heads, width]`, or if packed maybe without the batch."""

    def __init__(self, query: torch.Tensor, params: Any) -> None:
        length, self.batch = len(query), query.shape[1] if query.dim() == 4 else 1
        self.tokens = length * self.batch
        self.longest = self._longest_padded = longest_sequence(params, length)
        if not is_packed(params):
            self.boundaries = torch.arange(self.batch + 1, device=query.device) * length
        elif self.batch == 1:
            self.boundaries = padded_boundaries(params)
            if params.cu_seqlens_q_padded is not None:
                self._longest_padded = length  # Callers differ on whether it counts the padding.
        else:
            raise ValueError(f"A pack must have a batch size of 1, not {self.batch}.")

    @staticmethod
    def of(x: torch.Tensor) -> torch.Tensor:
        """A query, key or value as `[tokens, heads, width]`."""
        return to_rows(x) if x.dim() == 4 else x

    def output(self, heads: torch.Tensor) -> torch.Tensor:
        """`[tokens, heads, width]` as the `[length, batch, hidden]` that mcore expects back."""
        return from_rows(heads.flatten(1), self.batch)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """Plain attention. Under a causal mask no real token sees the padding, which follows it."""
        from .kernels.varlen import varlen_attention

        tensors = self.of(query), self.of(key), self.of(value)
        return varlen_attention(*tensors, self.boundaries, self._longest_padded, **options)
