"""The learner's pass through a layer, in few launches and with each prompt run once.

It reads the mcore layer's own weights. Anything but a pack with a `Sharing` takes mcore's forward.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from mcore_compat import gdn_variant, named_weights
from mcore_compat.kernels.add_norm import add_norm
from mcore_compat.kernels.gated_linear import gated_linear
from mcore_compat.kernels.hardware import takes_large_tiles

from .mixers import GDN, GQA, MLA, GatedGQA
from .names import Weights, within
from .sharing import Sharing

# Starts of the names of config fields that leave a layer's function as it is.
_HARMLESS = ("recompute_", "num_layers_in_", "use_te", "fused_layers")
# The experts stay mcore's, and flash attention always recomputes its scores.
_RECOMPUTED = {"core_attn", "moe", "moe_act", "shared_experts"}


def can_fuse(config: Any, overrides: Mapping[str, Any]) -> bool:
    whole = config.tensor_model_parallel_size == config.context_parallel_size == 1
    unchanged = all(name.startswith(_HARMLESS) for name in overrides)
    asked = set(config.recompute_modules) if config.recompute_granularity == "selective" else set()
    return whole and unchanged and asked <= _RECOMPUTED and overrides.get("fused_layers", True)


def _is_plain(config: Any) -> bool:
    return not getattr(config, "experimental_attention_variant", None)


def memory_saved(model: Any) -> float:
    """The part of a token's activations that it does without, if it repeats a shared prompt."""
    if not model.is_fused or not takes_large_tiles(next(model.parameters())):
        return 0.0
    if gdn_variant(model.config) == "gdn":  # Its recurrence sees whole sequences.
        return 0.5
    return float(_is_plain(model.config))


def _mixer(model: Any, module: Any, weights: Weights) -> GQA | GatedGQA | MLA | GDN | None:
    """DSA and GDN2 have none."""
    config, variant = model.config, gdn_variant(model.config)
    if variant and "linear_qkv.weight" in weights:
        return GatedGQA(weights, config, model.rope_factor)
    if not _is_plain(config):
        return GDN(weights, config) if variant == "gdn" else None
    if config.multi_latent_attention:
        return MLA(weights, module, model.latent_norm_eps, model.rope_factor)
    return GQA(weights, module)


class FusedForward:
    def __init__(self, model: Any, layer: Any) -> None:
        self.layer, self.config, self.rotary = layer, layer.config, model.rotary_pos_emb
        self.stock: Callable[..., Any] = layer.forward
        self.weights = named_weights(layer)
        self.mixer = _mixer(model, layer.self_attention, within(self.weights, "self_attention"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (sharing := getattr(kwargs.get("packed_seq_params"), "sharing", None)) is None:
            return self.stock(*args, **kwargs)
        w, x = self.weights, (args[0] if args else kwargs["hidden_states"]).squeeze(1)
        norm = self.config.layernorm_epsilon, self.config.layernorm_zero_centered_gamma
        if self.mixer is None or (sharing.suits_te and isinstance(self.mixer, (MLA, GatedGQA))):
            mixed = self._own_attention(x, sharing)
        else:
            x, normed = add_norm(x, None, w["input_layernorm.weight"], *norm)
            mixed = self.mixer(normed, sharing)
        x, normed = add_norm(x, mixed, w["pre_mlp_layernorm.weight"], *norm)
        if "mlp.router.weight" in w:
            return x[:, None] + self.layer.mlp(normed[:, None])[0], None
        up = F.linear(normed, w["mlp.linear_fc1.weight"])
        return gated_linear(up, w["mlp.linear_fc2.weight"], x)[:, None], None

    def _own_attention(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        """mcore's, on whole sequences. Only the MLP then shares a prompt."""
        whole, latent = sharing.whole, self.config.multi_latent_attention
        output, _ = self.layer.self_attention(
            self.layer.input_layernorm(sharing.spread(x)[:, None]),
            attention_mask=None,
            rotary_pos_emb=None if latent else self.rotary(whole.max_seqlen_q),
            packed_seq_params=whole,
        )
        return sharing.narrow(output.squeeze(1))
