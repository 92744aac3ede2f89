"""The layers of a GDN hybrid, as Qwen3-Next defines them."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from ..local_backend import backend_of
from ..norms import Norm


class OutputNorm(Norm):
    """An RMSNorm in fp32 that is not zero-centred, even where the model's other norms are."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        config = copy.copy(config)
        config.layernorm_zero_centered_gamma, config.normalization = False, "RMSNorm"
        super().__init__(config, *args, **kwargs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.float())


def with_gdn_layers(layers: list[Any], config: Any) -> list[Any]:
    """This stage's layer specs, with GDN for attention where `linear_attention_freq` says."""
    gdn = variants.get_gated_delta_net_module_spec(config, backend_of(config))
    gdn.submodules.out_norm = OutputNorm

    def convert(layer: Any) -> Any:
        changes = {"input_layernorm": IdentityOp, "self_attention": gdn}
        return dataclasses.replace(
            layer, submodules=dataclasses.replace(layer.submodules, **changes)
        )

    linear = variants.get_linear_attention_pattern(config)[get_transformer_layer_offset(config) :]
    return [convert(x) if is_gdn else x for x, is_gdn in zip(layers, linear, strict=False)]
