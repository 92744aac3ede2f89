"""PyTorch layers for specs that were written for Transformer Engine, with its parameter names."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.module import MegatronModule


class ReplicatedLinear(MegatronModule):
    """A projection without bias that every tensor-parallel rank holds whole."""

    def __init__(
        self, inputs: int, outputs: int, *, config: Any, init_method: Any, bias: bool, **_: Any
    ) -> None:
        super().__init__(config)
        if bias:
            raise NotImplementedError("A replicated projection's bias needs Transformer Engine.")
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        weight = torch.empty(outputs, inputs, dtype=config.params_dtype, device=device)
        if config.perform_initialization:
            init_method(weight)
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return F.linear(x, self.weight), None


class NormLinear(ColumnParallelLinear):
    """The config's norm, and then a column-parallel projection."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = self.config.layernorm_epsilon
        self._offset = int(self.config.layernorm_zero_centered_gamma)
        self.layer_norm_weight = self._vector(1 - self._offset)
        self.layer_norm_bias = None if self.config.normalization == "RMSNorm" else self._vector(0)

    def _vector(self, value: int) -> torch.nn.Parameter:
        vector = torch.nn.Parameter(self.weight.new_full([self.input_size], value))
        vector.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]
        return vector

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        weight = self.layer_norm_weight + self._offset
        if self.layer_norm_bias is None:
            x = F.rms_norm(x, weight.shape, weight, self.eps)
        else:
            x = F.layer_norm(x, weight.shape, weight, self.layer_norm_bias, self.eps)
        return super().forward(x, *args, **kwargs)


class LocalBackend(LocalSpecProvider):
    """mcore's local back end, with the two layers that it lacks."""

    def linear(self) -> type:
        return ReplicatedLinear

    def column_parallel_layer_norm_linear(self) -> type:
        return NormLinear

    def fuse_layernorm_and_linear(self) -> bool:
        return True
