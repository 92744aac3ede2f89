"""The indexer: its scores, and each query's top-k keys."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..twin import Twin
from .spans import Spans, chunk_rows


class Index(NamedTuple):
    """A key's score is the weighted sum, over heads, of its rectified products with the query."""

    query: torch.Tensor
    """`[queries, heads, width]`"""
    weights: torch.Tensor
    """`[queries, heads]`"""
    key: torch.Tensor
    """`[keys, width]`"""
    relu: bool = True

    def of(self, rows: slice) -> Index:
        return self._replace(query=self.query[rows], weights=self.weights[rows])


def _scores(
    query: torch.Tensor,
    weights: torch.Tensor,
    key: torch.Tensor,
    relu: bool,
    spans: Spans,
    window: slice,
    slots: torch.Tensor | None = None,
) -> torch.Tensor:
    """`[queries, window]` in fp32, with -inf outside the spans.

    With `slots`, query `i` finds its key `j` in row `slots[i, j]` of `key`.
    """
    keys = key[window] if slots is None else key[slots[:, window]]
    products = query.float() @ keys.float().mT
    scores = (weights.float()[:, None] @ (products.relu_() if relu else products)).squeeze(1)
    columns = torch.arange(window.start, window.stop, device=key.device)
    return scores.masked_fill_(~spans.cover(columns), -torch.inf)


def _scores_triton(
    query: torch.Tensor,
    weights: torch.Tensor,
    key: torch.Tensor,
    relu: bool,
    spans: Spans,
    window: slice,
    slots: torch.Tensor | None = None,
) -> torch.Tensor:
    from .scores_triton import launch

    return launch(Index(query, weights, key, relu), spans, window, slots)


index_scores = Twin(_scores, _scores_triton)


def _top_columns(scores: torch.Tensor, k: int) -> torch.Tensor:
    """The columns of each row's `k` largest, in no set order. Of ties, the earlier ones win."""
    # On the CPU, `topk` breaks ties by what else is in the row.
    return scores.argsort(descending=True, stable=True)[:, :k].int()


def _top_columns_triton(scores: torch.Tensor, k: int) -> torch.Tensor:
    from .top_triton import MAX_WIDTH, launch

    if scores.shape[1] > MAX_WIDTH:
        return scores.topk(k, sorted=False).indices.int()
    return launch(scores, k)


top_columns = Twin(_top_columns, _top_columns_triton)


def best_keys(
    index: Index, spans: Spans, window: slice, k: int, slots: torch.Tensor | None = None
) -> torch.Tensor:
    """The selection within one window, with no host sync. Of tied keys, the earlier ones win."""
    everything = spans.first(k)
    if window.stop - window.start <= k:
        return everything
    best = top_columns(index_scores(*index, spans, window, slots), k)
    return everything.where((spans.ends - spans.starts <= k)[:, None], best + window.start)


@torch.no_grad()
def select_keys(index: Index, spans: Spans, topk: int) -> torch.Tensor:
    """Each query's `topk` best keys, or all that it sees. Empty places come last.

    It waits for the device unless `spans` are on the host.
    """
    on_host, spans = spans.to("cpu"), spans.to(index.key.device)
    longest = int((on_host.ends - on_host.starts).max())
    selection = spans.first(min(topk, longest))
    if longest > topk:
        keys = len(index.key)
        per_key = 1 if index.key.is_cuda else index.query.shape[1]  # Triton sums the heads at once.
        for rows, window in on_host.chunks(chunk_rows(keys * per_key, index.key.device), keys):
            selection[rows] = best_keys(index.of(rows), spans.of(rows), window, topk)
    return selection
