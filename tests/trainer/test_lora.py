"""LoRA against PEFT."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText

from mcore_trainer import load_model, log_probs, save_model
from mcore_trainer.errors import InputError
from mcore_trainer.models import loading
from support.layouts import RECOMPUTE
from support.models import (
    TINY,
    needs_gdn,
    oracle,
    oracle_log_probs,
    random_sequences,
    save_multimodal,
)

pytestmark = pytest.mark.mcore
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
LORA = {"lora_rank": 4, "lora_alpha": 6}
SPLIT = {"linear_decoupled_in_proj": True}


def trained(folder, **options):
    model = load_model(folder, **LORA | options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(2):
        torch.cat(log_probs(model, random_sequences(12, 9))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def adapted(folder):
    keys = load_file(folder / "lora_adapter/adapter_model.safetensors")
    return {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in TINY),
        *((name, SPLIT) for name in ("qwen3_next", "qwen3_5") if name in TINY),
        ("qwen3", RECOMPUTE["uniform"]),
    ],
)
def test_a_trained_adapter_gives_pefts_log_probs_and_gradients(name, options, checkpoint, tmp_path):
    base, (tokens,) = checkpoint(name), random_sequences(14)
    save_model(model := trained(base, **options), tmp_path)
    peer = PeftModel.from_pretrained(oracle(base), tmp_path / "lora_adapter", is_trainable=True)
    (actual,), expected = log_probs(model, [tokens]), oracle_log_probs(peer, tokens)
    assert_close(actual.cpu(), expected, **TOLERANCE)
    assert_close(oracle_log_probs(oracle(tmp_path), tokens), expected, **TOLERANCE)
    assert not oracle_log_probs(oracle(base), tokens).allclose(expected, atol=0.01)
    (actual.sum().cpu() + expected.sum()).backward()
    for pair in model.adapter.pairs:
        theirs = peer.base_model.model.get_submodule(pair.module)
        assert_close(pair.a.grad.cpu(), theirs.lora_A.default.weight.grad, **TOLERANCE)
        assert_close(pair.b.grad.cpu(), theirs.lora_B.default.weight.grad, **TOLERANCE)
    assert all(weight.grad is None for weight in model.weights().values())


def test_updates_far_below_bf16s_steps_reach_the_merged_weights(checkpoint, tmp_path):
    save_model(load_model(checkpoint("qwen3"), torch.bfloat16), base := tmp_path / "base")
    model, (tokens,) = load_model(base, torch.bfloat16, **LORA), random_sequences(60)
    log_probs(model, [tokens])[0].sum().backward()
    torch.optim.Adam(model.parameters(), lr=2e-4).step()  # Moves a weight by 1/30 of its step.
    save_model(model, out := tmp_path / "out")
    peer = PeftModel.from_pretrained(oracle(base), out / "lora_adapter")
    before, merged, apart = (
        oracle_log_probs(x, tokens).sum() for x in (oracle(base), oracle(out), peer)
    )
    assert ((merged - before) / (apart - before)).item() == pytest.approx(1, abs=0.2)
    with pytest.raises(InputError, match="holds the adapter's base model"):
        save_model(model, base)


@needs_gdn
def test_the_adapter_of_a_multimodal_model_fits_it(tmp_path):
    base, (tokens,) = save_multimodal("qwen3_5", tmp_path / "base"), random_sequences(14)
    save_model(model := trained(base), tmp_path)
    whole = oracle(base, AutoModelForImageTextToText)
    peer = PeftModel.from_pretrained(whole, tmp_path / "lora_adapter")
    assert_close(log_probs(model, [tokens])[0].cpu(), oracle_log_probs(peer, tokens), **TOLERANCE)
    oracle(base).save_pretrained(text := tmp_path / "text")  # It keeps the nested names.
    save_model(model := trained(text), tmp_path)
    peer = PeftModel.from_pretrained(oracle(text), tmp_path / "lora_adapter")
    assert_close(log_probs(model, [tokens])[0].cpu(), oracle_log_probs(peer, tokens), **TOLERANCE)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj"]}, "q_proj down_proj"),
        ("llama", {"target_modules": r".*\.(k|v)_proj"}, "k_proj v_proj"),
        ("llama", {"target_modules": ["linear_fc1"]}, "gate_proj up_proj"),
        ("llama", {"exclude_modules": ".*self_attn.*"}, "gate_proj up_proj down_proj"),
        pytest.param(
            "qwen3_5",
            {"target_modules": "in_proj_ba"} | SPLIT,
            "in_proj_b in_proj_a",
            marks=needs_gdn,
        ),
    ],
)
def test_only_the_targets_change(name, options, expected, checkpoint, tmp_path):
    save_model(trained(checkpoint(name), **options), tmp_path)
    before, after = (load_file(x / "model.safetensors") for x in (checkpoint(name), tmp_path))
    changed = {key.removesuffix(".weight") for key, x in before.items() if not x.equal(after[key])}
    assert changed == adapted(tmp_path)
    assert {key.rpartition(".")[2] for key in changed} == set(expected.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj", "qproj"]}, r"\['qproj'\] names no linear layer.*q_proj"),
        ({"target_modules": "lm_head"}, "names no linear layer"),
        ({"target_modules": "*_proj"}, r"module pattern '\*_proj'"),
        ({"target_modules": None}, "names no linear layer"),
        ({"lora_alpha": 0}, "lora_alpha must be"),
        ({"lora_rank": -1}, "lora_rank must be"),
    ],
)
def test_bad_settings_are_named_before_weights_load(options, message, checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "read_shards", lambda *_: pytest.fail("The weights were read."))
    with pytest.raises(InputError, match=message):
        load_model(checkpoint("llama"), **LORA | options)
