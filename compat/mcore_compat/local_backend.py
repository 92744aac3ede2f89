"""PyTorch layers for specs that were written for Transformer Engine, with its parameter names."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule
from torch.nn import Parameter

from .norms import Norm, initial_device, norm_parameters, normalize


class ReplicatedLinear(MegatronModule):
    """A projection without bias that every tensor-parallel rank holds whole."""

    tensor_model_parallel = False  # Megatron-Bridge reads how a module is split from this.

    def __init__(
        self, inputs: int, outputs: int, *, config: Any, init_method: Any, bias: bool, **_: Any
    ) -> None:
        super().__init__(config)
        if bias:
            raise NotImplementedError("A replicated projection's bias needs Transformer Engine.")
        weight = torch.empty(
            outputs, inputs, dtype=config.params_dtype, device=initial_device(config)
        )
        if config.perform_initialization:
            init_method(weight)
        self.weight = Parameter(weight)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return F.linear(x, self.weight), None


class LayerNormColumnParallelLinear(ColumnParallelLinear):
    """The config's norm, and then a projection. Megatron-Bridge knows such a layer by its name."""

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
        return LayerNormColumnParallelLinear

    def fuse_layernorm_and_linear(self) -> bool:
        return True


def backend_of(config: Any) -> Any:
    """The provider of layer classes for the config's `transformer_impl`."""
    if config.transformer_impl == "local":
        return LocalBackend()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    return TESpecProvider()
