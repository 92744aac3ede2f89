"""What is particular to the checkpoints of GDN hybrids."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText

from mcore_trainer import load_model, log_probs, save_model
from mcore_trainer.errors import InputError
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling
from support.fp8 import tensors_of
from support.models import (
    needs_gdn,
    needs_gdn2,
    oracle,
    oracle_log_probs,
    random_sequences,
    save_multimodal,
    save_tiny,
    tiny_config,
)

pytestmark = [pytest.mark.mcore, needs_gdn]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def stored(folder):
    return tensors_of(folder)


@pytest.mark.parametrize(
    ("name", "stacked"), [("qwen3_5", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True)]
)
def test_a_multimodal_checkpoint_loads_as_its_language_model(name, stacked, tmp_path):
    source, (tokens,) = save_multimodal(name, tmp_path / "in", stacked), random_sequences(20)
    model, before = load_model(source), stored(source)
    assert any(key.endswith("gate_up_proj") for key in before) == stacked
    expected = oracle_log_probs(oracle(source, AutoModelForImageTextToText), tokens)
    assert_close(log_probs(model, [tokens])[0].cpu(), expected, **TOLERANCE)
    before = {key: x.clone() for key, x in before.items()}
    (source / "model.safetensors").write_bytes(b"")
    save_model(model, out := tmp_path / "out")
    assert_close(stored(out), before, atol=0, rtol=0)
    assert (out / "preprocessor_config.json").exists()
    assert_close(oracle_log_probs(oracle(out, AutoModelForImageTextToText), tokens), expected)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5"])
def test_the_split_projection_changes_no_result_and_no_export(name, checkpoint, tmp_path):
    fused, split = (load_model(checkpoint(name), linear_decoupled_in_proj=x) for x in (False, True))
    sequences = random_sequences(9, 20)
    assert_close(log_probs(split, sequences), log_probs(fused, sequences), **TOLERANCE)
    prompts, greedy = [x.tolist() for x in sequences], Sampling(8, 0.0)
    both = (Engine(x, max_length=32).generate(prompts, 1, greedy) for x in (fused, split))
    assert_close(*([x.log_probs for x in completions] for completions in both), **TOLERANCE)
    save_model(split, tmp_path)
    assert_close(stored(tmp_path), stored(checkpoint(name)), atol=0, rtol=0)


def test_a_model_with_no_attention_rolls_out(tmp_path):
    model = load_model(save_tiny("qwen3_5", tmp_path, layer_types=["linear_attention"] * 3))
    (prompt,) = random_sequences(6)
    (completion,) = Engine(model, max_length=32).generate([prompt.tolist()], 1, Sampling(20))
    (scores,) = log_probs(model, [torch.cat([prompt, torch.tensor(completion.tokens)])])
    assert_close(torch.tensor(completion.log_probs), scores[5:].cpu(), **TOLERANCE)


def test_states_that_do_not_fit_mean_fewer_sequences_at_once(checkpoint):
    model, prompts = load_model(checkpoint("qwen3_5")), [x.tolist() for x in random_sequences(7, 3)]
    roomy = Engine(model, max_length=32)
    tight = Engine(model, max_length=32, max_sequences=10**9, memory_fraction=1e-4)
    both = (engine.generate(prompts, 3, Sampling(9, 0.0)) for engine in (roomy, tight))
    assert_close(*([x.tokens for x in completions] for completions in both))


@needs_gdn2
def test_gdn2_starts_from_a_config_alone(tmp_path, caplog):
    tiny_config("gdn2").save_pretrained(tmp_path)
    first, (tokens,) = load_model(tmp_path), random_sequences(20)
    assert "starts from random" in caplog.text
    torch.manual_seed(5)
    assert_close(load_model(tmp_path).weights(), first.weights(), atol=0, rtol=0)
    save_model(first, tmp_path)
    expected = oracle_log_probs(oracle(tmp_path), tokens)
    assert_close(log_probs(first, [tokens])[0].cpu(), expected, **TOLERANCE)
    assert expected.std() > 0.01


def test_no_other_model_does(tmp_path):
    tiny_config("qwen3_5").save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"neither model\.safetensors"):
        load_model(tmp_path)
