"""Models as a drop-in user builds them: mcore's own specs, layers and RoPE."""

from importlib import import_module

import torch
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from safetensors.torch import load_file

import mcore_compat
from mcore_compat.specs import is_sparse
from mcore_trainer.models.families import config_fields
from mcore_trainer.models.names import transformers_parts
from mcore_trainer.models.source import Source

from .layouts import DEVICE, ON_GPU, packed_params
from .models import YARN, save_tiny


def save_for_stock(name, folder, yarn=False, **changes):
    """With the one epsilon, and the YaRN scales, that every release reads alike."""
    rope = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}} if yarn else {}
    return save_tiny(name, folder, **{"rms_norm_eps": 1e-6} | rope | changes)


def stock_config(hf, dtype=torch.float32, use_te=False, **changes):
    fields, rope = config_fields(hf), hf.rope_parameters
    if "kv_lora_rank" in fields:
        fields |= {"rope_type": "rope", "rotary_base": rope["rope_theta"]}
    if rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        fields |= {"rope_type": "yarn", "original_max_position_embeddings": original}
    fields.pop("dsa_indexer_rotate_activation", None)
    fields |= {"use_cpu_initialization": not ON_GPU}
    return mcore_compat.transformer_config(dtype=dtype, use_te=use_te, **fields | changes)


def stock_spec(config):
    te = config.transformer_impl != "local"
    if not is_sparse(config) and not mcore_compat.gdn_variant(config):
        options = {"multi_latent_attention": True, "qk_layernorm": config.qk_layernorm}
        if te:
            return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
        return gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization="RMSNorm")
    specs = import_module("megatron.core.models.gpt.experimental_attention_variant_module_specs")
    if hasattr(specs, "get_transformer_block_with_experimental_attention_variant_spec"):
        return specs.get_transformer_block_with_experimental_attention_variant_spec(config)
    backend = import_module("mcore_compat.local_backend").LocalBackend()  # DSA's first commit.
    mlp = gpt_layer_specs.get_mlp_module_spec_for_backend(backend)
    return specs.get_dsa_module_spec_for_backend(backend, True, False, True, mlp=mlp)


def attention_specs(spec):
    return [x.submodules.self_attention for x in getattr(spec, "layer_specs", [spec])]


def stock_model(folder, spec=stock_spec, load=True, **options):
    source = Source.find(folder)
    hf = source.config
    config = stock_config(hf, **options)
    rope = {
        "position_embedding_type": "rope",
        "rotary_percent": hf.rope_parameters.get("partial_rotary_factor", 1.0),
    }
    model = GPTModel(config, spec(config), hf.vocab_size, 128, **rope)
    model.to(DEVICE, config.params_dtype)
    model.source = source
    if not load:
        return model
    stored = load_file(folder / "model.safetensors")
    weights = mcore_compat.named_weights(model)
    for name, part in transformers_parts(weights, config, hf.model_type).items():
        part.write(stored[name] - int(name.endswith("linear_attn.norm.weight")))  # Zero-centred.
    return model


def _scored(logits, tokens):
    return (
        logits[: len(tokens) - 1]
        .float()
        .log_softmax(-1)
        .gather(1, tokens[1:, None].to(DEVICE))[:, 0]
    )


def packed_log_probs(model, sequences, align=1, tail=0, **options):
    params, padded = packed_params([len(x) for x in sequences], align, **options)
    rows = [
        torch.nn.functional.pad(x, (0, n - len(x))) for x, n in zip(sequences, padded, strict=True)
    ]
    tokens = torch.nn.functional.pad(torch.cat(rows), (0, tail))
    logits = model(tokens[None].to(DEVICE), None, None, packed_seq_params=params)[0][: sum(padded)]
    return torch.cat(list(map(_scored, logits.split(padded), sequences)))


def one_by_one(model, sequences):
    return torch.cat([_scored(model(x[None].to(DEVICE), None, None)[0], x) for x in sequences])


def batched(model, sequences):
    return torch.cat(
        list(map(_scored, model(torch.stack(sequences).to(DEVICE), None, None), sequences))
    )
