"""One name for each weight, whichever spec built the model."""

from __future__ import annotations

import re

import torch

# Transformer Engine folds a norm into the projection after it, and numbers experts in one module.
_LOCAL_NAMES = {
    r"self_attention\.(linear_qkv|in_proj)\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
    r"experts\.(linear_fc\d)\.weight(\d+)": r"experts.local_experts.\2.\1.weight",
}


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A model's own parameters and router biases, under the names that the local spec gives."""
    biases = [(name, x) for name, x in model.named_buffers() if name.endswith(".expert_bias")]
    weights = {}
    for name, tensor in [*model.named_parameters(), *biases]:
        for pattern, replacement in _LOCAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return weights


def set_latent_norm_eps(attention: torch.nn.Module, eps: float) -> None:
    """Give the norms of an MLA layer's compressed query and key-value an epsilon of their own."""
    for name in ("q_layernorm", "kv_layernorm", "linear_q_up_proj", "linear_kv_up_proj"):
        module = getattr(attention, name, None)
        if module is not None and hasattr(module, "eps"):
            module.eps = eps
