"""The supported architectures: how each one's transformers config reads in mcore's terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from ..errors import InputError

Fields = dict[str, Any]

# Settings that the layers here do not implement, with the values that are fine.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleave": (True,),
    # transformers passes over these, but the engines that serve a model follow them.
    "moe_layer_freq": (1,),
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
}
_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SPARSE = ("deepseek_v32", "glm_moe_dsa")
_QWEN_HYBRIDS = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


def _common(hf: Any) -> Fields:
    return {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": getattr(hf, "intermediate_size", None),
        "num_attention_heads": hf.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        # With dropout, the learner would not score what the sampler drew from.
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }


def _llama(hf: Any) -> Fields:
    width = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    return {"num_query_groups": hf.num_key_value_heads, "kv_channels": width}


def _experts(hf: Any, is_moe: list[int], count: int, shared_width: int) -> Fields:
    return {
        "moe_layer_freq": is_moe,
        "num_moe_experts": count,
        "moe_ffn_hidden_size": hf.moe_intermediate_size,
        "moe_shared_expert_intermediate_size": shared_width or None,
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_router_dtype": "fp32",
        "moe_router_pre_softmax": hf.num_experts_per_tok == 1,  # mcore refuses top-1 without it.
        # Balancing the experts would move the policy outside its gradient.
        "moe_router_bias_update_rate": 0.0,
        "moe_router_load_balancing_type": "none",
    }


def _deepseek_v3(hf: Any) -> Fields:
    rope = hf.rope_parameters
    softmax_mscale = rope.get("mscale_all_dim") or 0.0
    fields = {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": hf.q_lora_rank,
        "kv_lora_rank": hf.kv_lora_rank,
        "qk_head_dim": hf.qk_nope_head_dim,
        "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
        "v_head_dim": hf.v_head_dim,
        "kv_channels": hf.v_head_dim,
        # The angles come from `Rotary`, so these only set the softmax scale. Releases differ on
        # which of the two mscales they read for it.
        "rope_type": "yarn",
        "rotary_scaling_factor": 1.0 if rope["rope_type"] == "default" else rope["factor"],
        "mscale": softmax_mscale,
        "mscale_all_dim": softmax_mscale,
    }
    is_moe = [int(layer >= hf.first_k_dense_replace) for layer in range(hf.num_hidden_layers)]
    if hf.model_type in _SPARSE:
        is_moe = [int(kind == "sparse") for kind in hf.mlp_layer_types]
    if not any(is_moe):
        return fields
    shared = hf.moe_intermediate_size * hf.n_shared_experts
    biased = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    return fields | _experts(hf, is_moe, hf.n_routed_experts, shared) | biased


def _sparse(hf: Any, *, interleaved: bool) -> Fields:
    if hf.q_lora_rank is None:
        raise InputError(f"{hf.name_or_path}: {hf.model_type} needs a q_lora_rank.")
    return _deepseek_v3(hf) | {
        "experimental_attention_variant": "dsa",
        "dsa_indexer_n_heads": hf.index_n_heads,
        "dsa_indexer_head_dim": hf.index_head_dim,
        "dsa_indexer_topk": hf.index_topk,
        "dsa_indexer_rope_interleaved": getattr(hf, "indexer_rope_interleave", interleaved),
        "dsa_indexer_k_norm_epsilon": 1e-6,
        # The Hadamard rotation serves FP8 keys. Here it would only add rounding.
        "dsa_indexer_rotate_activation": False,
    }


def _shared_indices(hf: Any) -> Fields:
    """mcore knows one pattern: the first layers run the indexer, and then every n-th."""
    full = [kind == "full" for kind in hf.indexer_types]
    if all(full):
        return {}
    lead = full.index(False)
    step = [*full, True].index(True, lead) - lead + 1
    if not lead or full[lead:] != [i % step == 0 for i in range(1, len(full) - lead + 1)]:
        raise InputError(
            f"{hf.name_or_path}: indexer_types={hf.indexer_types} is not supported. After the "
            'leading "full" layers, such layers must come at a fixed step.'
        )
    return {"dsa_indexer_topk_freq": step, "dsa_indexer_skip_topk_offset": lead}


def _hybrid(hf: Any, variant: str = "gdn") -> Fields:
    sizes = "conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads"
    fields = _llama(hf) | {f"linear_{size}": getattr(hf, f"linear_{size}") for size in sizes}
    fields |= {
        "experimental_attention_variant": variant,
        "linear_attention_freq": [int(kind == "linear_attention") for kind in hf.layer_types],
        "qk_layernorm": True,
        "attention_output_gate": True,
        "layernorm_zero_centered_gamma": True,
    }
    if not (experts := _qwen_experts(hf)):
        return fields
    return fields | experts | {"moe_shared_expert_gate": True}


def _qwen_experts(hf: Any) -> Fields:
    dense, step = getattr(hf, "mlp_only_layers", ()), getattr(hf, "decoder_sparse_step", 1)
    is_moe = [int(i not in dense and (i + 1) % step == 0) for i in range(hf.num_hidden_layers)]
    if not getattr(hf, "num_experts", 0) or not any(is_moe):
        return {}
    return _experts(hf, is_moe, hf.num_experts, getattr(hf, "shared_expert_intermediate_size", 0))


FAMILIES: dict[str, Callable[[Any], Fields]] = {
    "llama": _llama,
    "qwen2": lambda hf: _llama(hf) | {"add_qkv_bias": True},
    "qwen3": lambda hf: _llama(hf) | {"qk_layernorm": True},
    "qwen3_moe": lambda hf: _llama(hf) | {"qk_layernorm": True} | _qwen_experts(hf),
    "deepseek_v3": _deepseek_v3,
    "deepseek_v32": lambda hf: _sparse(hf, interleaved=False),
    "glm_moe_dsa": lambda hf: _sparse(hf, interleaved=True) | _shared_indices(hf),
    **dict.fromkeys(_QWEN_HYBRIDS, _hybrid),
    "gdn2": lambda hf: _hybrid(hf, "gdn2"),
}


def latent_norm_eps(hf: Any) -> float:
    """The epsilon of MLA's two latent norms, as the model's makers have it.

    DeepSeek's code fixes it. transformers does so for GLM-5 too, unlike slime and vLLM.
    """
    return hf.rms_norm_eps if hf.model_type == "glm_moe_dsa" else 1e-6


def config_fields(hf: Any) -> Fields:
    """The fields of mcore's transformer config. Refuses a setting that would be ignored."""
    rope, kinds = hf.rope_parameters, getattr(hf, "layer_types", None) or ()
    settings = [(name, getattr(hf, name, fine[0]), fine) for name, fine in _REQUIRED.items()]
    kind = "deepseek_sparse_attention" if hf.model_type in _SPARSE else "full_attention"
    hybrid = hf.model_type in (*_QWEN_HYBRIDS, "gdn2")
    settings += [("layer_types", x, (kind, "linear_attention")[: 1 + hybrid]) for x in kinds]
    settings.append(("rope_type", rope["rope_type"], _ROPE_TYPES))
    if hasattr(hf, "kv_lora_rank"):
        settings += [(name, getattr(hf, name, only), (only,)) for name, only in _ROUTING.items()]
    if hf.model_type == "qwen3_moe":
        settings.append(("sliding_window", hf.sliding_window, (None,)))
    if not hybrid:
        settings.append(("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), (1.0,)))
    for name, value, fine in settings:
        if value not in fine:
            raise InputError(
                f"{hf.name_or_path}: {name}={value!r} is not supported for {hf.model_type} "
                f"(supported: {', '.join(map(repr, fine))})."
            )
    return _common(hf) | FAMILIES[hf.model_type](hf)
