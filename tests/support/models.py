"""Tiny transformers models of each family, with weights under which every mistake shows."""

import copy
import inspect
import json

import pytest
import torch
from megatron.core.transformer.transformer_config import TransformerConfig
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe
from transformers.models.qwen3_next import modeling_qwen3_next

from mcore_compat import gdn_attribute
from mcore_trainer.models.gdn2 import GDN2Config

from .recurrence import GDN2ForCausalLM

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
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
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
_GDN = {
    **{"num_hidden_layers": 3, "head_dim": 32, "linear_num_key_heads": 2},
    **{"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_EXPERTS = {
    **{"num_experts": 6, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
}
HYBRID = {
    "qwen3_next": (
        "qwen3_next",
        _GDN | _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "qwen3_5": ("qwen3_5_text", _GDN | {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _GDN | _EXPERTS),
    "gdn2": ("gdn2", _GDN),
}
_ALL = TINY | SPARSE | HYBRID
# From here on, TINY has the models that the installed release can build.
_FIELD_NEEDED = dict.fromkeys(SPARSE, "dsa_indexer_topk") | {"dsa_shared": "dsa_indexer_topk_freq"}
TINY |= {x: SPARSE[x] for x, field in _FIELD_NEEDED.items() if hasattr(TransformerConfig, field)}
_CLASS_NEEDED = dict.fromkeys(HYBRID, "GatedDeltaNet") | {"gdn2": "GatedDeltaNet2"}
TINY |= {x: HYBRID[x] for x, kind in _CLASS_NEEDED.items() if gdn_attribute(kind)}
needs_dsa = pytest.mark.skipif("dsa" not in TINY, reason="this release has no DSA")
needs_gdn = pytest.mark.skipif("qwen3_5" not in TINY, reason="this release has no GDN")
needs_gdn2 = pytest.mark.skipif("gdn2" not in TINY, reason="this release has no GDN2")


def available(*names):
    """Parameters that skip where the installed release cannot build the model."""
    lacking = pytest.mark.skip(reason="this release cannot build the model")
    return [name if name in TINY else pytest.param(name, marks=lacking) for name in names]


def tiny_config(name, **changes):
    model_type, fields = _ALL[name]
    fields = copy.deepcopy(_BASE | fields | changes)
    return GDN2Config(**fields) if name == "gdn2" else AutoConfig.for_model(model_type, **fields)


def randomize(model, spread=0.15):
    generator = torch.Generator().manual_seed(1)
    hybrid = hasattr(model.config.get_text_config(), "linear_num_key_heads")
    for key, tensor in model.state_dict().items():
        if "norm" in key:
            low = -0.5 if hybrid and "linear_attn" not in key else 0.5
            tensor.uniform_(low, low + 1, generator=generator)
        elif key.endswith("A_log"):  # From heads that remember a whole sequence to forgetful ones.
            tensor.copy_(torch.linspace(-4, 1, len(tensor)))
        elif hybrid:  # Their norms amplify rounding, in transformers too, unless inputs are large.
            large = "conv1d" in key or "embed_tokens" in key
            tensor.normal_(0, 0.5 if large else spread / 3, generator=generator)
        else:
            tensor.normal_(0, spread, generator=generator)
    return model


def save_tiny(name, folder, spread=0.15, **changes):
    build = GDN2ForCausalLM if name == "gdn2" else AutoModelForCausalLM.from_config
    randomize(build(tiny_config(name, **changes)), spread).save_pretrained(folder)
    return folder


def as_published(name, folder):
    """Write the config in transformers 4's spellings, which most models on the hub have."""
    model_type, fields = _ALL[name]
    config = _BASE | fields | {"model_type": model_type, "torch_dtype": "float32"}
    scaling = dict(config.pop("rope_parameters", {"rope_theta": 10000.0}))
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling or None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_multimodal(name, folder, stacked=False, **changes):
    """As Qwen3.5 is published: with a vision tower, and a multi-token prediction layer."""
    text = tiny_config(name, **changes)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    fields = {"vision_config": vision, "tie_word_embeddings": text.tie_word_embeddings}
    config = AutoConfig.for_model(name, text_config=text.to_dict(), **fields)
    model = randomize(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    tensors = {"mtp.layers.0.mlp.up_proj.weight": torch.randn(32, 64)}
    for key, x in model.state_dict().items():
        start, _, kind = key.rpartition(".experts.")
        if start and not stacked:
            for number, expert in enumerate(x):
                names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
                for part, rows in zip(names, expert.chunk(len(names)), strict=True):
                    tensors[f"{start}.experts.{number}.{part}.weight"] = rows.clone()
        elif key != "lm_head.weight" or not text.tie_word_embeddings:
            tensors[key] = x
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def oracle(folder, kind=AutoModelForCausalLM):
    for module in (modeling_qwen3_next, modeling_qwen3_5, modeling_qwen3_5_moe):
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            setattr(module, name, inspect.unwrap(getattr(module, name)))  # Never fla's kernels.
    is_gdn2 = '"gdn2"' in (folder / "config.json").read_text()
    model = (GDN2ForCausalLM if is_gdn2 else kind).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, module in model.named_modules():
        # GLM-5 is served so. transformers alone fixes this epsilon at 1e-6.
        if name.endswith("_a_layernorm") and model.config.model_type == "glm_moe_dsa":
            module.variance_epsilon = model.config.rms_norm_eps
    return model


def oracle_log_probs(model, sequence, temperature=1.0):
    logits = model(sequence[None], use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1).gather(1, sequence[1:, None]).squeeze(1)


def random_sequences(*lengths):
    return [torch.randint(VOCABULARY, (length,)) for length in lengths]
