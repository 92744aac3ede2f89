"""Tiny transformers models of each family, with weights under which every mistake shows."""

import pytest
import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 97
_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 2,
}
_MOE = _MLA | {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
}
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 3.0}
YARN = _SCALED | {"rope_type": "yarn"}
_DSA = {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 32}

TINY = {
    "llama": ("llama", {"rope_parameters": _LLAMA3}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mla": ("deepseek_v3", _MLA),
    "mla_direct_query": ("deepseek_v3", _MLA | {"q_lora_rank": None}),
    "mla_moe": (
        "deepseek_v3",
        _MOE | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "mla_moe_ungrouped": (
        "deepseek_v3",
        _MOE | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
}
SPARSE = {
    "dsa": ("deepseek_v32", _MLA | _DSA),
    "dsa_yarn": (
        "deepseek_v32",
        _MOE | _DSA | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "dsa_glm": ("glm_moe_dsa", _MOE | _DSA | {"n_group": 1, "topk_group": 1}),
    "dsa_shared": (
        "glm_moe_dsa",
        _MLA
        | _DSA
        | {"num_hidden_layers": 4, "first_k_dense_replace": 4, "index_topk_pattern": "FSFS"},
    ),
}
_ALL = TINY | SPARSE
# From here on, TINY has the models that the installed release can build.
_FIELD_NEEDED = dict.fromkeys(SPARSE, "dsa_indexer_topk") | {"dsa_shared": "dsa_indexer_topk_freq"}
TINY |= {x: SPARSE[x] for x, field in _FIELD_NEEDED.items() if hasattr(TransformerConfig, field)}
needs_dsa = pytest.mark.skipif("dsa" not in TINY, reason="this release has no DSA")


def save_tiny(name, folder, spread=0.15, **changes):
    model_type, fields = _ALL[name]
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **_BASE | fields | changes)
    )
    generator = torch.Generator().manual_seed(1)
    for key, tensor in model.state_dict().items():
        if "norm" in key:
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            tensor.normal_(0, spread, generator=generator)
    model.save_pretrained(folder)
    return folder


def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def oracle_log_probs(model, sequence, temperature=1.0):
    logits = model(sequence[None]).logits[0, :-1]
    return (logits / temperature).log_softmax(-1).gather(1, sequence[1:, None]).squeeze(1)


def random_sequences(*lengths):
    return [torch.randint(VOCABULARY, (length,)) for length in lengths]
