"""What `load_model` refuses, and what it passes over."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mcore_trainer import load_model
from mcore_trainer.errors import InputError

NORM, HEAD = "model.layers.1.input_layernorm.weight", "lm_head.weight"


@pytest.fixture
def altered(checkpoint, tmp_path):
    def altered(name="llama", weights=(), **config):
        folder = shutil.copytree(checkpoint(name), tmp_path / "model")
        tensors = load_file(folder / "model.safetensors") | dict(weights)
        save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        return folder

    return altered


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": {NORM: None}}, f"lacks weights: {NORM}"),
        ({"weights": {"model.extra": torch.ones(2)}}, "unused weights: model.extra"),
        ({"weights": {NORM: torch.ones(3)}}, rf"{NORM} has shape \(3,\)"),
        ({"num_hidden_layers": 1}, "unused weights: model.layers.1"),
        ({"tie_word_embeddings": True}, f"{HEAD} differs"),
        ({"model_type": "gpt2"}, "architecture 'gpt2' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"name": "qwen2", "layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
    ],
)
def test_the_cause_is_named(change, message, altered):
    with pytest.raises(InputError, match=message):
        load_model(altered(**change))


def test_broken_and_absent_files_are_named(altered, tmp_path):
    folder = altered()
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"Cannot read .*model\.safetensors"):
        load_model(folder)
    weights.unlink()
    with pytest.raises(InputError, match=r"neither model\.safetensors"):
        load_model(folder)
    with pytest.raises(InputError, match="neither a folder nor a model on the hub"):
        load_model(tmp_path / "absent")


def test_what_transformers_ignores_is_passed_over(altered, checkpoint, caplog):
    embedding = load_file(checkpoint("qwen2") / "model.safetensors")["model.embed_tokens.weight"]
    names = ["0.self_attn.rotary_emb.inv_freq", "2.eh_proj.weight", "2.enorm.weight"]
    extras = {f"model.layers.{name}": torch.ones(2) for name in names}
    model = load_model(altered("qwen2", extras | {HEAD: embedding}))
    assert model.output_weight.cpu().equal(embedding)
    assert "model.layers.2." in caplog.text
