"""PyTorch norms that, unlike mcore's own, may be zero-centred or sequence-parallel."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from torch.nn import Parameter


def initial_device(config: Any) -> Any:
    return "cpu" if config.use_cpu_initialization else torch.cuda.current_device()


def norm_parameters(config: Any, width: int) -> tuple[Parameter, Parameter | None]:
    """The weight and the bias of the config's norm."""

    def vector(value: int) -> Parameter:
        values = torch.full(
            [width], value, dtype=config.params_dtype, device=initial_device(config)
        )
        parameter = Parameter(values)
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        return parameter

    weight = vector(0 if config.layernorm_zero_centered_gamma else 1)
    return weight, None if config.normalization == "RMSNorm" else vector(0)


def normalize(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float, centered: bool
) -> torch.Tensor:
    """RMSNorm, or with a bias LayerNorm. A `centered` weight holds its distance from 1."""
    weight = weight.to(x.dtype)
    if bias is not None:
        return F.layer_norm(x, weight.shape, weight + centered, bias.to(x.dtype), eps)
    if not centered:
        return F.rms_norm(x, weight.shape, weight, eps)
    x = F.rms_norm(x, weight.shape, None, eps)
    return torch.addcmul(x, x, weight)  # In bf16, 1 + weight would round most of the weight away.


class Norm(MegatronModule):
    """The config's norm."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(config)
        self.eps = eps
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        self.weight, self.bias = norm_parameters(config, hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return normalize(x, self.weight, self.bias, self.eps, self.zero_centered_gamma)


def replace_norms(layer: Any) -> None:
    """Put `Norm` in place of each norm in a local layer spec."""
    for parts in (layer.submodules, layer.submodules.self_attention.submodules):
        for name, kind in vars(parts).items():
            if name.endswith("layernorm") and kind not in (IdentityOp, None):
                setattr(parts, name, Norm)
