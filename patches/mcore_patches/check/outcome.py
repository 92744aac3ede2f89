"""A forward and a backward pass, of a layer or of its reference, and how far two are apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import mcore_compat

from .reference import Weights

Formula = Callable[[Any, Weights, Tensor], Tensor]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float().cpu() - expected.float().cpu()).norm() / expected.float().norm())


def random_inputs(layer: Any, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """An input and an output's gradient, `[tokens, hidden]` on the CPU, that bf16 holds exactly."""
    shape, generator = (2, sum(lengths), layer.config.hidden_size), torch.Generator().manual_seed(1)
    x, grad = torch.randn(shape, generator=generator).bfloat16().float()
    return x, grad


def _outcome(
    forward: Callable[[Tensor], Tensor], weights: Weights, x: Tensor, grad: Tensor
) -> dict[str, Any]:
    x = x.detach().requires_grad_()
    output = forward(x)
    output.backward(grad)
    return {"output": output.detach(), "input": x.grad} | {k: v.grad for k, v in weights.items()}


def layer_outcome(
    layer: Any, forward: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor
) -> dict[str, Any]:
    """The output and every gradient. `forward` calls the layer, with `[tokens, 1, hidden]`."""
    layer.zero_grad()
    x, grad = (y.to(next(layer.parameters()).device, layer.config.params_dtype) for y in (x, grad))
    return _outcome(lambda x: forward(x[:, None])[:, 0], mcore_compat.named_weights(layer), x, grad)


def reference_outcome(
    layer: Any, formula: Formula, lengths: Sequence[int], x: Tensor, grad: Tensor
) -> dict[str, Tensor]:
    """The same from the layer's weights: in fp32, on the CPU, and one sequence at a time."""
    weights = {
        name: weight.detach().to("cpu", torch.float32).requires_grad_()
        for name, weight in mcore_compat.named_weights(layer).items()
        if ".indexer." not in name  # Only its own loss gives an indexer gradients.
    }

    def forward(x: Tensor) -> Tensor:
        return torch.cat([formula(layer.config, weights, part) for part in x.split(list(lengths))])

    return _outcome(forward, weights, x, grad)
