"""What `load_model` refuses, and what it passes over."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mcore_trainer import load_model, log_probs, save_model
from mcore_trainer.errors import InputError
from support.fp8 import tensors_of
from support.jobs import run_python
from support.models import oracle, oracle_log_probs, random_sequences, save_tiny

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
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"name": "qwen2", "layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"name": "mla_moe", "scoring_func": "softmax"}, "scoring_func='softmax'"),
        ({"name": "mla_moe", "topk_method": "greedy"}, "topk_method='greedy'"),
        ({"name": "qwen3_5", "output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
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


def test_what_transformers_ignores_is_passed_over(altered, checkpoint, tmp_path):
    embedding = load_file(checkpoint("qwen2") / "model.safetensors")["model.embed_tokens.weight"]
    names = ["0.self_attn.rotary_emb.inv_freq", "2.eh_proj.weight", "2.enorm.weight"]
    extras = {f"model.layers.{name}": torch.ones(2) for name in names}
    model = load_model(altered("qwen2", extras | {HEAD: embedding}))
    assert model.output_weight.cpu().equal(embedding)
    save_model(model, tmp_path / "out")
    assert extras.keys() - tensors_of(tmp_path / "out").keys() == {next(iter(extras))}


def test_zero_shared_experts(tmp_path):
    folder, (tokens,) = save_tiny("mla_moe", tmp_path, n_shared_experts=0), random_sequences(9)
    expected = oracle_log_probs(oracle(folder), tokens)
    assert_close(log_probs(load_model(folder), [tokens])[0].cpu(), expected, atol=1e-4, rtol=1e-4)


def test_saving_leaves_no_other_models_template_and_no_private_file(altered, tmp_path):
    source, target = altered(), tmp_path / "out"
    (source / "tokenizer.json").write_text("{}")
    target.mkdir()
    for name in ("chat_template.jinja", "notes.txt"):
        (target / name).touch()
    save_model(load_model(source), target)
    assert {x.name for x in target.iterdir()} == {x.name for x in source.iterdir()} | {"notes.txt"}
    assert len({x.stat().st_mode for x in target.iterdir()}) == 1


def test_loading_keeps_the_callers_random_state(checkpoint):
    code = f"""import torch, mcore_trainer
torch.manual_seed(123)
mcore_trainer.load_model({str(checkpoint("llama"))!r})
print(torch.initial_seed())"""
    assert run_python(code).split()[-1] == "123"
