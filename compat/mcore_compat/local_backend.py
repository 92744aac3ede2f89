"""PyTorch layers for specs that were written for Transformer Engine, with its parameter names."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from torch.nn import Parameter


def _device(config: Any) -> Any:
    return "cpu" if config.use_cpu_initialization else torch.cuda.current_device()


class ReplicatedLinear(MegatronModule):
    """A projection without bias that every tensor-parallel rank holds whole."""

    def __init__(
        self, inputs: int, outputs: int, *, config: Any, init_method: Any, bias: bool, **_: Any
    ) -> None:
        super().__init__(config)
        if bias:
            raise NotImplementedError("A replicated projection's bias needs Transformer Engine.")
        weight = torch.empty(outputs, inputs, dtype=config.params_dtype, device=_device(config))
        if config.perform_initialization:
            init_method(weight)
        self.weight = Parameter(weight)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return F.linear(x, self.weight), None


def norm_parameters(config: Any, width: int) -> tuple[Parameter, Parameter | None]:
    """The weight and the bias of the config's norm."""

    def vector(value: int) -> Parameter:
        values = torch.full([width], value, dtype=config.params_dtype, device=_device(config))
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
    """The config's norm. Unlike mcore's local one, it may be zero-centred."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(config)
        self.eps = eps
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        self.weight, self.bias = norm_parameters(config, hidden_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return normalize(x, self.weight, self.bias, self.eps, self.zero_centered_gamma)


def allow_centered_norms(layer: Any) -> None:
    """Put `Norm` in place of each norm in a local layer spec."""
    for parts in (layer.submodules, layer.submodules.self_attention.submodules):
        for name, kind in vars(parts).items():
            if name.endswith("layernorm") and kind not in (IdentityOp, None):
                setattr(parts, name, Norm)


class NormLinear(ColumnParallelLinear):
    """The config's norm, and then a column-parallel projection."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = self.config.layernorm_epsilon
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(self.config, self.input_size)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        centered = self.config.layernorm_zero_centered_gamma
        x = normalize(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, centered)
        return super().forward(x, *args, **kwargs)


class LocalBackend(LocalSpecProvider):
    """mcore's local back end, with the layers that it lacks."""

    def layer_norm(self, *args: Any, **kwargs: Any) -> type:
        return Norm

    def linear(self) -> type:
        return ReplicatedLinear

    def column_parallel_layer_norm_linear(self) -> type:
        return NormLinear

    def fuse_layernorm_and_linear(self) -> bool:
        return True


def backend_of(config: Any) -> Any:
    """The provider of layer classes for the config's `transformer_impl`."""
    if config.transformer_impl == "local":
        return LocalBackend()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    return TESpecProvider()
