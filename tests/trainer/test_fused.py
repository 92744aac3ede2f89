"""The fused layers, which run each prompt once, against transformers."""

import pytest
import torch
from torch.testing import assert_close

from mcore_patches.check.outcome import relative_error
from mcore_trainer import load_model, log_probs
from mcore_trainer.batch import Batch
from mcore_trainer.config.schema import Actor
from mcore_trainer.models import mixers, sharing
from mcore_trainer.models.scoring import Scoring
from mcore_trainer.workers.learner import micro_batches
from support.gradients import gradients, oracle_gradients
from support.models import available, oracle, oracle_log_probs, random_sequences, save_tiny
from support.patches import on_three_releases

pytestmark = pytest.mark.mcore
RESPONSES = torch.tensor([5, 1, 9, 4, 3, 2, 70, 6])
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}


def samples():
    """The fourth prompt differs from the third in one token. The next two are a single token."""
    long, single, other = random_sequences(21, 1, 8)
    changed = torch.cat([long[:7], (long[7:8] + 1) % 97, long[8:]])
    prompts = [long, long, long, changed, single, single, other, other]
    return [torch.cat(x) for x in zip(prompts, random_sequences(*RESPONSES), strict=True)]


def outcome(model, sequences, weights):
    lengths = torch.tensor([len(x) for x in sequences])
    scoring = Scoring.of(model, torch.cat(sequences), lengths, RESPONSES)
    saved = len(torch.cat(sequences)) - len(scoring.pack.tokens)
    alone = sharing._LONG == 1 and model.config.transformer_impl != "local"
    assert saved == (2 * 20 + 7) * (model.is_fused and not alone)
    scores = scoring.log_probs(model, scoring.forward(model), 1.0)[0].cpu()
    (scores @ weights).backward()
    return {"scores": scores.detach()} | gradients(model)


def expected_outcome(folder, sequences, weights):
    model = oracle(folder)
    pairs = zip(sequences, RESPONSES, strict=True)
    scores = torch.cat([oracle_log_probs(model, x)[-count:] for x, count in pairs])
    (scores @ weights).backward()
    return {"scores": scores.detach()} | oracle_gradients(model, folder / "gradients")


@pytest.mark.parametrize(
    "name",
    available(
        *("llama", "qwen2", "qwen3", "qwen3_moe", "mla_direct_query", "mla_moe"),
        *("dsa_yarn", "dsa_shared", "qwen3_5", "qwen3_5_moe", "gdn2"),
    ),
)
@pytest.mark.parametrize(
    "fields",
    [{}, RECOMPUTE | {"recompute_num_layers": 1}, {"fused_layers": False}],
    ids=["fused", "recomputed", "mcore's"],
)
def test_shared_prompts_change_nothing(name, fields, checkpoint):
    inputs, model = (samples(), torch.randn(100)), load_model(checkpoint(name), **fields)
    assert model.is_fused == fields.get("fused_layers", True)
    expected = expected_outcome(checkpoint(name), *inputs)
    assert_close(outcome(model, *inputs), expected, atol=1e-4, rtol=1e-4)


@on_three_releases()
@pytest.mark.parametrize("name", available("qwen3", "mla_moe", "qwen3_5"))
def test_the_attention_kernel_takes_shared_prompts(name, checkpoint, monkeypatch):
    monkeypatch.setattr(mixers, "flash_serves", lambda *_: True)
    inputs = samples(), torch.randn(100)
    actual = outcome(load_model(checkpoint(name)), *inputs)
    assert_close(actual, expected_outcome(checkpoint(name), *inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("once", "expected"),
    [(True, [(0, 3), (3, 6), (6, 7), (7, 8)]), (False, [(0, 2), (2, 3), (3, 6), (6, 7), (7, 8)])],
)
def test_a_prompt_counts_once_where_it_is_held_once(once, expected, checkpoint, monkeypatch):
    monkeypatch.setattr("mcore_trainer.models.stack.flash_serves", lambda *_: once)
    lengths = torch.tensor([len(x) for x in samples()])
    batch, config = (
        Batch(torch.cat(samples()), lengths, RESPONSES),
        Actor(ppo_max_token_len_per_gpu=48),
    )
    runs = micro_batches(load_model(checkpoint("llama")), batch, config)
    assert [(x.start, x.stop) for x in runs] == expected


@pytest.mark.parametrize("name", available("llama", "qwen3_5", "gdn2", "dsa_yarn"))
@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_repeated_prompt_counts_as_far_as_it_is_held(name, has_kernel, checkpoint, monkeypatch):
    """The first three samples have 78 tokens, of which 40 repeat."""
    monkeypatch.setattr("mcore_trainer.models.stack.flash_serves", lambda *_: has_kernel)
    batch = Batch(torch.cat(samples()), torch.tensor([len(x) for x in samples()]), RESPONSES)
    model, needed = load_model(checkpoint(name)), 78
    if has_kernel:
        needed -= {"llama": 40, "qwen3_5": 20}.get(name, 0)
    for budget, fitting in ((needed, 3), (needed - 1, 2)):
        first, *_ = micro_batches(model, batch, Actor(ppo_max_token_len_per_gpu=budget))
        assert first == slice(0, fitting)


def test_a_field_that_changes_the_layers_is_not_passed_over(checkpoint):
    plain, changed = (
        log_probs(load_model(checkpoint("llama"), **fields), [torch.arange(9)])[0]
        for fields in ({}, {"activation_func": torch.nn.functional.gelu})
    )
    assert not changed.allclose(plain, atol=1e-2)


@pytest.mark.parametrize(("module", "is_fused"), [("core_attn", True), ("mlp", False)])
def test_selective_recompute_is_not_passed_over(module, is_fused, checkpoint):
    fields = {"recompute_granularity": "selective", "recompute_modules": [module]}
    assert load_model(checkpoint("mla"), **fields).is_fused == is_fused


@pytest.mark.parametrize("name", available("qwen3", "mla_moe", "qwen3_5"))
def test_overrides_without_effect_leave_the_layers_fused(name, checkpoint, caplog):
    fields = {"linear_decoupled_in_proj": False, "fp8": None, "fp8_recipe": "delayed"}
    fields |= {
        "hidden_dropout": 0.0,
        "moe_permute_fusion": False,
        "fp32_residual_connection": False,
    }
    assert load_model(checkpoint(name), **fields).is_fused
    assert "fused" not in caplog.text


def test_the_user_is_told_once_why_the_layers_are_not_fused(checkpoint, caplog):
    load_model(checkpoint("llama"), fused_layers=False)
    load_model(checkpoint("llama"), layernorm_epsilon=0.5, hidden_dropout=0.0)
    (message,) = (x for x in caplog.messages if "fused" in x)
    assert "because of layernorm_epsilon=0.5. " in message


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mla"])
@pytest.mark.parametrize("long", [False, True], ids=["short", "as if long"])
def test_in_bf16_they_are_as_close_as_mcores_layers(name, long, tmp_path, monkeypatch):
    if long:
        monkeypatch.setattr(sharing, "_LONG", 1)
        monkeypatch.setattr(sharing, "_SMALL_PART", 1)
    folder, inputs = (
        save_tiny(name, tmp_path, 0.05, **{} if name == "mla" else {"head_dim": 64}),
        (samples(), torch.randn(100)),
    )
    expected = expected_outcome(folder, *inputs)

    def worst_error(**fields):
        actual = outcome(load_model(folder, torch.bfloat16, **fields), *inputs)
        return max(relative_error(actual[key], x) for key, x in expected.items())

    ours, mcores = worst_error(), worst_error(fused_layers=False)
    print(f"error: {name} {ours:.4f}, in mcore's layers {mcores:.4f}")
    assert ours < min(1.5 * mcores, 0.05)
