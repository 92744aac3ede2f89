"""Attention over a selection of keys."""

from __future__ import annotations

import torch
from torch.utils.checkpoint import checkpoint

from ..twin import Twin
from .spans import Spans, chunk_rows


def selection_mask(selection: torch.Tensor, window: slice) -> torch.Tensor:
    """`[queries, window]`: whether each key is selected. Rows start on 16-byte boundaries."""
    width = window.stop - window.start
    mask = selection.new_zeros(len(selection), width // 16 * 16 + 16, dtype=torch.bool)
    columns = (selection.long() - window.start).masked_fill_(selection < 0, width)
    return mask.scatter_(1, columns, True)[:, :width]


def selection_spans(selection: torch.Tensor, keys: int) -> Spans:
    """From each query's first selected key to its last."""
    return Spans(selection.masked_fill(selection < 0, keys).amin(1), selection.amax(1) + 1)


def _attend_chunk(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    selection: torch.Tensor,
    window: slice,
    scale: float,
) -> torch.Tensor:
    key, value = key[window].float(), value[window].float()
    hidden = ~selection_mask(selection, window)
    logits = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    weights = logits.masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0.0)
    return torch.einsum("hqk,khd->qhd", weights, value).to(query.dtype)


def _sparse_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor | int,
    selection: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Differentiable attention of `[queries, heads, width]` over each query's selected keys.

    Either `key` and `value` have the query's heads, or `key` is one latent head and `value` says
    how many of its leading columns are the value. A query with no keys gives zeros.
    """
    value = key[..., :value] if isinstance(value, int) else value
    rows = chunk_rows(len(key) * query.shape[1], key.device)
    outputs = [
        checkpoint(
            *(_attend_chunk, query[run], key, value, selection[run]),
            *(slice(min(window.start, window.stop), window.stop), scale),
            use_reentrant=False,
            preserve_rng_state=False,
        )
        for run, window in selection_spans(selection, len(key)).chunks(rows, len(key))
    ]
    return torch.cat(outputs)


def _sparse_attention_triton(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor | int,
    selection: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    from .latent_triton import LatentAttention
    from .masked_triton import MaskedAttention

    query, key, selection = query.contiguous(), key.contiguous(), selection.contiguous()
    if not isinstance(value, int):
        return MaskedAttention.apply(query, key, value.contiguous(), selection, scale)
    if torch.are_deterministic_algorithms_enabled():  # The keys' gradient is added by atomics.
        return _sparse_attention(query, key, value, selection, scale)
    return LatentAttention.apply(query, key, value, selection, scale)


sparse_attention = Twin(_sparse_attention, _sparse_attention_triton)
