"""The learner's pass through a layer, in few launches and with each prompt run once.

It reads the mcore layer's own weights. Anything but a pack with a `Sharing` takes mcore's forward.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from mcore_compat import gdn_variant, named_weights
from mcore_compat.kernels.add_norm import add_norm
from mcore_compat.kernels.gated_linear import gated_linear

from .mixers import GDN, GQA, MLA, GatedGQA
from .names import Weights, within
from .sharing import Sharing

# Config fields that a fused layer follows as mcore's does, or that lie outside of a layer.
_FOLLOWED = re.compile(
    r"(recompute|num_layers_in|account_for|pipeline|cross_entropy)_.*|.*(_p2p_|init_method).*"
    r"|.*_initialization|.*_fusion|persist_layer_norm|use_te|transformer_impl|fused_layers"
    r"|(moe|dsa)_.*"  # Those modules stay mcore's.
    r"|(fp8|tp_comm|cp_comm)_.*"  # These act only with FP8, or a layout that is never fused.
)
# The experts stay mcore's, and flash attention always recomputes its scores.
_RECOMPUTED = {"core_attn", "moe", "moe_act", "shared_experts"}


def why_not_fused(
    config: Any, overrides: Mapping[str, Any], config_without: Callable[[list[str]], Any]
) -> str | None:
    """The settings that need mcore's own layers, if any.

    `config_without` builds the config as it would be without some of the overrides.
    """
    layout = "tensor_model_parallel_size", "context_parallel_size"
    reasons = [name for name in layout if getattr(config, name) > 1]
    recomputed = config.recompute_modules if config.recompute_granularity == "selective" else ()
    if set(recomputed) - _RECOMPUTED:
        reasons.append("recompute_modules")
    doubtful = [name for name in overrides if not _FOLLOWED.fullmatch(name)]
    if not gdn_variant(config):
        doubtful = [name for name in doubtful if not name.startswith("linear_")]
    if doubtful:
        plain = config_without(doubtful)
        reasons += [x for x in doubtful if getattr(config, x, None) != getattr(plain, x, None)]
    return ", ".join(f"{x}={overrides.get(x, getattr(config, x, None))}" for x in reasons) or None


def _is_plain(config: Any) -> bool:
    return not getattr(config, "experimental_attention_variant", None)


def memory_saved(model: Any) -> float:
    """The part of a token's activations that it does without, if it repeats a shared prompt."""
    if not model.is_fused or not model.stack.has_flash:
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
