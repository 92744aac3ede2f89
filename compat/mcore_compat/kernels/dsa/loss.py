"""The indexer's loss: its softmax should match the attention weights, averaged over heads."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..matmul import matmul_fp32
from .selection import Index
from .spans import Spans, chunk_rows


class Teacher(NamedTuple):
    """The attention to imitate. `key` has the query's heads or one; `group` holds further heads."""

    query: torch.Tensor
    key: torch.Tensor
    scale: float
    group: dist.ProcessGroup | None = None


def indexer_loss(
    index: Index,
    teacher: Teacher,
    spans: Spans,
    selection: torch.Tensor | None,
    counted: torch.Tensor | None = None,
    summed: bool = False,
) -> torch.Tensor:
    """The `counted` queries' KL divergences, averaged or `summed`; differentiable in `index`.

    Both distributions run over the selection, or with None over all the keys that a query sees.
    """
    total = _IndexerLoss.apply(*index, teacher, spans, selection, counted)
    if summed:
        return total
    return total / (len(index.query) if counted is None else counted.sum().clamp(min=1))


def _products(query: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """`[queries, heads, n]`, from `[queries or 1, n, width]` keys that all heads share."""
    grouped = query.reshape(len(keys), -1, query.shape[-1])
    return matmul_fp32(grouped, keys.mT).view(*query.shape[:2], -1)


def _target(
    teacher: Teacher,
    rows: slice,
    window: slice,
    columns: torch.Tensor,
    hidden: torch.Tensor,
    sparse: bool,
) -> torch.Tensor:
    query, key = teacher.query[rows], teacher.key
    if key.shape[1] == 1:
        logits = _products(query, key[:, 0][columns])
    else:
        logits = matmul_fp32(query.transpose(0, 1), key[window].permute(1, 2, 0)).transpose(0, 1)
        if sparse:
            logits = logits.take_along_dim(columns[:, None] - window.start, dim=2)
    bias = torch.where(hidden, -1e30, 0.0)[:, None]
    target = torch.add(bias, logits, alpha=teacher.scale, out=logits).softmax(-1).sum(1)
    if teacher.group is not None and teacher.group.size() > 1:
        dist.all_reduce(target, group=teacher.group)
    return (target / target.sum(-1, keepdim=True)).masked_fill_(hidden, 0.0)


class _IndexerLoss(torch.autograd.Function):
    """The loss is a scalar, so each chunk's gradient is taken at once and only scaled later."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        weights: torch.Tensor,
        key: torch.Tensor,
        relu: bool,
        teacher: Teacher,
        spans: Spans,
        selection: torch.Tensor | None,
        counted: torch.Tensor | None,
    ) -> torch.Tensor:
        query_grad, weights_grad = torch.empty_like(query), torch.empty_like(weights)
        key_grad = torch.zeros_like(key, dtype=torch.float32)
        loss = key_grad.new_zeros(())
        per_row = max(query.shape[1], teacher.query.shape[1]) * len(key)
        if selection is not None and teacher.key.shape[1] == 1:
            per_row = selection.shape[1] * teacher.key.shape[2]
        for rows, window in spans.chunks(chunk_rows(-(-per_row // 4), key.device), len(key)):
            if selection is None:
                columns = torch.arange(window.start, window.stop, device=key.device)[None]
            else:
                columns = selection[rows].long()
            hidden = ~spans.of(rows).cover(columns)
            if counted is not None:
                hidden |= ~counted[rows, None]
            columns = columns.clamp(window.start, window.stop - 1)
            target = _target(teacher, rows, window, columns, hidden, selection is not None)

            keys, heads = key[columns], weights[rows].float()
            products = _products(query[rows], keys)
            products = products.relu_() if relu else products
            scores = (heads[:, None] @ products).squeeze(1)
            log_probs = scores.masked_fill_(hidden, -1e30).log_softmax(-1)
            loss += (target.xlogy(target) - target * log_probs).sum()

            score_grad = (log_probs.exp() - target).masked_fill_(hidden, 0.0)
            weights_grad[rows] = (products @ score_grad[..., None]).squeeze(2)
            grad = score_grad.to(key.dtype)[:, None].expand_as(products)
            grad = (grad * (products > 0) if relu else grad).reshape(len(keys), -1, keys.shape[1])
            query_grad[rows] = (grad @ keys).view_as(query[rows]) * heads[..., None]
            weighted = (query[rows] * heads[..., None]).to(key.dtype).view(*grad.shape[:2], -1)
            key_grad.index_add_(0, columns.flatten(), matmul_fp32(grad.mT, weighted).flatten(0, 1))
        ctx.save_for_backward(query_grad, weights_grad, key_grad)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(x * grad for x in ctx.saved_tensors), None, None, None, None, None
