"""A model's layers as a stack of decoding blocks."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from mcore_compat import named_weights
from mcore_compat.kernels.cache_write import Placement
from mcore_compat.kernels.log_probs import matmul_fp32
from mcore_compat.kernels.paged_attention import Pages
from mcore_compat.kernels.pointwise import rms_norm

from ..models.model import Model
from .blocks import GQA, MLA, MLP, Experts, Prompts, Weights, within


class _Layer(NamedTuple):
    attention_norm: torch.Tensor
    attention: GQA | MLA
    mlp_norm: torch.Tensor
    mlp: MLP | Experts


def _layer(model: Model, module: Any, weights: Weights) -> _Layer:
    of_attention, of_mlp = within(weights, "self_attention"), within(weights, "mlp")
    attention: GQA | MLA
    if model.config.multi_latent_attention:
        scale = module.self_attention.softmax_scale
        attention = MLA(of_attention, model.config, scale, model.latent_norm_eps)
    else:
        attention = GQA(of_attention, model.config)
    mlp = Experts(of_mlp, module.mlp.router) if "router.weight" in of_mlp else MLP(of_mlp)
    return _Layer(
        weights["input_layernorm.weight"], attention, weights["pre_mlp_layernorm.weight"], mlp
    )


class Decoder:
    """Holds the model's parameters themselves, so every update shows at once."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._eps = model.config.layernorm_epsilon
        self._layers = [_layer(model, x, named_weights(x)) for x in model.decoder.layers]
        self.cache_rows = [layer.attention.cache_row for layer in self._layers]

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        caches: list[torch.Tensor],
        context: Prompts | Pages,
    ) -> torch.Tensor:
        """Write the tokens into their cache slots, and return their final hidden states."""
        model = self._model
        angles, factor = model.rotary_pos_emb.angles(positions), model.rotary_pos_emb.factor or 1.0
        at = Placement(angles.cos() * factor, angles.sin() * factor, slots)
        residual, x = F.embedding(tokens, model.embedding.word_embeddings.weight), None
        for layer, cache in zip(self._layers, caches, strict=True):
            x = rms_norm(residual, layer.attention_norm, self._eps, add=x)
            x = layer.attention(x, cache, at, context)
            x = layer.mlp(rms_norm(residual, layer.mlp_norm, self._eps, add=x))
        return rms_norm(residual, model.decoder.final_layernorm.weight, self._eps, add=x)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """In fp32, as the learner computes them."""
        return matmul_fp32(hidden, self._model.output_weight.T)
