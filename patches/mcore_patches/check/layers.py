"""Single layers from mcore's own specs, built as a drop-in user builds them."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.spec_utils import build_module

import mcore_compat

from ..fixes.variants import SPECS

_ON_GPU = torch.cuda.is_available()
_COMMON = {
    **{"num_layers": 1, "normalization": "RMSNorm", "add_bias_linear": False},
    **{"use_cpu_initialization": not _ON_GPU},
}
# The heads have DeepSeek's widths, because those decide which kernels run.
MLA_SHAPE = _COMMON | {
    **{"hidden_size": 512, "num_attention_heads": 8, "kv_channels": 128, "q_lora_rank": 256},
    **{"kv_lora_rank": 256, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128},
    **{"multi_latent_attention": True, "qk_layernorm": True, "attention_dropout": 0.0},
    **{"rope_type": "rope", "rotary_scaling_factor": 1.0, "init_method_std": 0.05},
}
DSA_SHAPE = MLA_SHAPE | {
    **{"experimental_attention_variant": "dsa", "num_attention_heads": 16, "kv_lora_rank": 512},
    **{"dsa_indexer_n_heads": 32, "dsa_indexer_head_dim": 128, "dsa_indexer_loss_coeff": 0.0},
}
GDN_SHAPE = _COMMON | {
    **{"hidden_size": 128, "num_attention_heads": 4, "linear_attention_freq": [1]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32, "init_method_std": 0.1},
    **{"activation_func": torch.nn.functional.silu},
}


def build(spec: Any, config: Any, kind: type | None = None) -> Any:
    groups = mcore_compat.group_kwargs(spec.module)
    spec.module = kind or spec.module
    layer = build_module(spec, config, layer_number=1, **groups).to("cuda" if _ON_GPU else "cpu")
    for name, weight in layer.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    return layer


def mla_layer(
    dtype: torch.dtype, use_te: bool, spec_options: dict[str, Any] | None = None, **fields: Any
) -> Any:
    config = mcore_compat.transformer_config(dtype=dtype, use_te=use_te, **MLA_SHAPE | fields)
    options = {"multi_latent_attention": True, "qk_layernorm": True, **(spec_options or {})}
    if use_te:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization="RMSNorm")
    return build(spec.submodules.self_attention, config)


def dsa_layer(dtype: torch.dtype, use_te: bool, **fields: Any) -> Any:
    config = mcore_compat.transformer_config(dtype=dtype, use_te=use_te, **DSA_SHAPE | fields)
    spec = import_module(SPECS).get_experimental_attention_variant_module_spec(config)
    return build(spec, config)


def gdn_layer(
    variant: str = "gdn",
    dtype: torch.dtype = torch.float32,
    use_te: bool = False,
    kind: type | None = None,
    **fields: Any,
) -> Any:
    """`kind` is a subclass to build in place of the spec's own."""
    fields = GDN_SHAPE | {"experimental_attention_variant": variant} | fields
    config = mcore_compat.transformer_config(dtype=dtype, use_te=use_te, **fields)
    layer = build(import_module(SPECS).get_gated_delta_net_module_spec(config), config, kind)
    layer.A_log.data.copy_(torch.linspace(-4, 1, len(layer.A_log)))  # Long memories, and short.
    return layer
