"""Loaded models against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from mcore_trainer import load_model, log_probs, save_model
from mcore_trainer.errors import InputError
from mcore_trainer.models import files
from support.gradients import gradients, oracle_gradients
from support.kernels import relative_error
from support.models import (
    HYBRID,
    TINY,
    available,
    needs_dsa,
    oracle,
    oracle_log_probs,
    random_sequences,
    save_tiny,
)

pytestmark = pytest.mark.mcore
each_model = pytest.mark.parametrize("name", TINY)


def both_passes(folder, scratch, lengths=(7, 32, 2, 19, 7), **options):
    sequences = random_sequences(*lengths)
    weights = torch.randn(sum(len(sequence) - 1 for sequence in sequences))
    model, reference = load_model(folder, **options), oracle(folder)
    actual = torch.cat(log_probs(model, sequences)).cpu()
    expected = torch.cat([oracle_log_probs(reference, sequence) for sequence in sequences])
    (actual @ weights).backward()
    (expected @ weights).backward()
    return (
        actual.detach(),
        expected.detach(),
        gradients(model),
        oracle_gradients(reference, scratch),
    )


@each_model
def test_log_probs_and_gradients_equal_transformers(name, checkpoint, tmp_path):
    lengths = {"lengths": (5, 64, 67)} if name in HYBRID else {}  # Around a chunk's 64 tokens.
    actual, expected, grads, expected_grads = both_passes(checkpoint(name), tmp_path, **lengths)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_close(grads, expected_grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", available("qwen3", "mla_moe", "qwen3_5_moe"))
@pytest.mark.parametrize(
    "recompute",
    [
        {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
        {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]},
    ],
    ids=["full", "core"],
)
def test_recompute_keeps_the_gradients(name, recompute, checkpoint, tmp_path):
    _, _, grads, expected_grads = both_passes(checkpoint(name), tmp_path, **recompute)
    assert_close(grads, expected_grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", available("llama", "qwen2", "qwen3", "mla", "mla_direct_query", "qwen3_5", "gdn2")
)
@pytest.mark.parametrize("use_te", [False, pytest.param(True, marks=pytest.mark.te)])
def test_bf16_is_as_close_to_fp32_as_transformers_own_bf16(name, use_te, checkpoint, tmp_path):
    folder = checkpoint(name)
    state = torch.get_rng_state()
    actual, expected, grads, expected_grads = both_passes(
        folder, tmp_path / "fp32", dtype=torch.bfloat16, use_te=use_te
    )
    torch.set_rng_state(state)
    sequences = random_sequences(7, 32, 2, 19, 7)
    peer = oracle(folder).bfloat16()
    peer_log_probs = torch.cat([oracle_log_probs(peer, x) for x in sequences]).float()
    (peer_log_probs @ torch.randn(len(expected))).backward()
    peer_grads = oracle_gradients(peer, tmp_path / "bf16")
    assert relative_error(actual, expected) < 2 * relative_error(peer_log_probs.detach(), expected)
    worst = max(relative_error(peer_grads[key], grad) for key, grad in expected_grads.items())
    assert max(relative_error(grads[key], x) for key, x in expected_grads.items()) < 2 * worst


@pytest.mark.parametrize("name", available("mla", "dsa_glm"))
@pytest.mark.parametrize("fused", [True, False])
def test_latent_norms_take_their_makers_epsilon(name, fused, tmp_path):
    """At GLM-5's epsilon, it shows where the latents are small."""
    folder = save_tiny(name, tmp_path, 0.02, rms_norm_eps=1e-5)
    reference, (tokens,) = oracle(folder), random_sequences(6)
    for key, weight in reference.state_dict().items():
        weight *= 0.02 if "_a_proj" in key else 10 if "lm_head" in key else 1
    reference.save_pretrained(folder)
    (actual,) = log_probs(load_model(folder, fused_layers=fused), [tokens])
    assert_close(actual.cpu(), oracle_log_probs(reference, tokens), atol=1e-4, rtol=1e-4)


@needs_dsa
def test_the_indexer_rotates_as_the_config_says(tmp_path):
    """Apart from that, transformers' two families with DSA are one."""
    fields = {"first_k_dense_replace": 2, "indexer_rope_interleave": False}
    folder = save_tiny("dsa_glm", tmp_path / "glm", rms_norm_eps=1e-6, **fields)
    twin, (tokens,) = save_tiny("dsa", tmp_path / "twin", rms_norm_eps=1e-6), random_sequences(30)
    expected = oracle_log_probs(oracle(twin), tokens)
    shutil.copy(twin / "model.safetensors", folder)
    assert_close(log_probs(load_model(folder), [tokens])[0].cpu(), expected, atol=1e-4, rtol=1e-4)


@needs_dsa
def test_an_fp32_indexer_keeps_off_transformer_engines_tf32(checkpoint, monkeypatch):
    from megatron.core.transformer.experimental_attention_variant import dsa

    if not (project := getattr(dsa, "_dsa_weights_proj_forward_gemm", None)):
        pytest.skip("this release has no such projection")
    may_use_te = []

    def record(x, weight, te_gemm_supported):
        may_use_te.append(te_gemm_supported)
        return project(x, weight, te_gemm_supported)

    monkeypatch.setattr(dsa, "_dsa_weights_proj_forward_gemm", record)
    log_probs(load_model(checkpoint("dsa")), random_sequences(20))
    assert may_use_te == [False, False]


@each_model
def test_sequences_of_a_pack_do_not_see_each_other(name, checkpoint):
    model, sequences = load_model(checkpoint(name)), random_sequences(9, 5, 1, 12)
    before = log_probs(model, sequences)
    after = log_probs(model, [*random_sequences(14), *sequences[1:]])
    assert [len(x) for x in before] == [8, 4, 0, 11]
    assert_close(before[1:], after[1:], atol=1e-5, rtol=1e-5)


@each_model
def test_saving_gives_back_the_checkpoint(name, checkpoint, tmp_path):
    save_model(load_model(checkpoint(name)), tmp_path)
    saved, original = (load_file(x / "model.safetensors") for x in (tmp_path, checkpoint(name)))
    assert_close(saved, original, atol=0, rtol=0)
    (sequence,) = random_sequences(40)
    assert_close(*(oracle_log_probs(oracle(x), sequence) for x in (tmp_path, checkpoint(name))))


def test_shards_replace_an_earlier_model_and_load_again(checkpoint, tmp_path, monkeypatch):
    model, (sequence,) = load_model(checkpoint("mla_moe")), random_sequences(20)
    save_model(model, tmp_path)
    with torch.no_grad():
        model.output_weight.mul_(2)
    monkeypatch.setattr(files, "SHARD_BYTES", 60_000)
    save_model(model, tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    expected = log_probs(model, [sequence])[0].cpu()
    assert_close(oracle_log_probs(oracle(tmp_path), sequence), expected, atol=1e-4, rtol=1e-4)
    assert_close(log_probs(load_model(tmp_path), [sequence])[0].cpu(), expected)


@pytest.mark.parametrize("temperature", [0, -1, float("nan")])
def test_a_temperature_without_a_distribution_is_refused(temperature, checkpoint):
    with pytest.raises(InputError, match="temperature must be above 0"):
        log_probs(load_model(checkpoint("llama")), random_sequences(4), temperature)


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (torch.tensor([3, 97]), "Token 97 is outside"),
        (torch.tensor([-100, 3]), "Token -100 is outside"),
        (torch.tensor([[1, 2]]), "Sequence 0 is not"),
        (torch.tensor([1.0, 2.0]), "Sequence 0 is not"),
        (torch.tensor([], dtype=torch.long), "Sequence 0 is not"),
    ],
)
def test_bad_sequences_are_named(sequence, message, checkpoint):
    with pytest.raises(InputError, match=message):
        log_probs(load_model(checkpoint("llama")), [sequence])


@pytest.mark.parametrize("normalised", [True, False])
def test_one_expert_for_each_token(normalised, tmp_path):
    folder = save_tiny("qwen3_moe", tmp_path, num_experts_per_tok=1, norm_topk_prob=normalised)
    (tokens,) = random_sequences(12)
    expected = oracle_log_probs(oracle(folder), tokens)
    assert_close(log_probs(load_model(folder), [tokens])[0].cpu(), expected, atol=1e-4, rtol=1e-4)
