"""Scoring a split model by plain autograd, without mcore's schedule and DDP wrapper."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

import mcore_compat
from mcore_compat.collectives import summed

from .model import Model
from .scoring import Scoring
from .shards import EMBEDDING


def log_probs(model: Model, scoring: Scoring, temperature: float) -> torch.Tensor:
    """The same on every stage. All ranks of the model must call it, and then its backward."""
    groups = mcore_compat.process_groups()
    stage, stages = groups.pp.rank(), groups.pp.size()
    if stage:
        shape = (len(scoring.pack.tokens) // groups.tp.size(), 1, model.config.hidden_size)
        received = torch.empty(shape, dtype=model.config.params_dtype, device=model.device)
        dist.recv(received, group=groups.pp, group_src=stage - 1)
        received.requires_grad_().register_hook(partial(_pass_back, groups.pp))
        model.set_input_tensor(received)
    hidden = scoring.forward(model)
    if stage == stages - 1:
        result = scoring.log_probs(model, hidden, temperature)[0].contiguous()
    else:
        result = _PassOn.apply(hidden, scoring.count, groups.pp)
    summed(result.data, groups.pp)
    if model.is_split and result.requires_grad:
        result.register_hook(lambda _: _complete_afterwards(model))
    return result


def _pass_back(group: dist.ProcessGroup, grad: torch.Tensor) -> None:
    dist.send(grad.contiguous(), group=group, group_dst=group.rank() - 1)


class _PassOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, count: int, group: Any) -> torch.Tensor:
        dist.send(hidden.contiguous(), group=group, group_dst=group.rank() + 1)
        ctx.group, ctx.empty = group, partial(hidden.new_empty, hidden.shape)
        return hidden.new_zeros(count, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        dist.recv(grad := ctx.empty(), group=ctx.group, group_src=ctx.group.rank() + 1)
        return grad, None, None


def _complete_afterwards(model: Model) -> None:
    """Set earlier gradients aside, so that only this pass's are summed over the ranks."""
    if vars(model).get("_completed_pass") == (this_pass := torch._C._current_graph_task_id()):
        return
    model._completed_pass = this_pass
    shards = model.trained_shards()
    earlier = {name: shard.tensor.grad for name, shard in shards.items()}
    model.zero_grad()

    def complete() -> None:
        groups = mcore_compat.process_groups()
        for name, shard in shards.items():
            weight = shard.tensor
            grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if not shard.spans:  # Each tensor-parallel rank has seen only some tokens or heads.
                summed(grad, groups.tp)
            if name == EMBEDDING and model.share_embeddings_and_output_weights:
                summed(grad, parallel_state.get_embedding_group())
            summed(grad, groups.expert_replicas if shard.is_expert else groups.replicas)
            grad /= groups.dp.size()
            weight.grad = grad if (before := earlier[name]) is None else before.add_(grad)

    torch.autograd.Variable._execution_engine.queue_callback(complete)
