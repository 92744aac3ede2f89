"""The sampler against the learner and against transformers."""

import pytest
import torch
from torch.testing import assert_close

from mcore_compat.kernels.dsa import selection
from mcore_trainer import load_model, log_probs
from mcore_trainer.errors import InputError
from mcore_trainer.rollout import blocks, indexer
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling
from support.models import TINY, YARN, available, needs_dsa, oracle, random_sequences, save_tiny

pytestmark = pytest.mark.mcore
STOPS = frozenset({1, 2, 3})


def prompts_of(*lengths):
    return [sequence.tolist() for sequence in random_sequences(*lengths)]


def sampler_and_learner(model, engine, prompts, n, sampling):
    completions = engine.generate(prompts, n, sampling)
    repeated = [prompt for prompt in prompts for _ in range(n)]
    sequences = [torch.tensor([*p, *c.tokens]) for p, c in zip(repeated, completions, strict=True)]
    with torch.no_grad():
        scored = log_probs(model, sequences, sampling.temperature or 1.0)
    learner = torch.cat([x[len(p) - 1 :] for p, x in zip(repeated, scored, strict=True)])
    return torch.tensor([x for c in completions for x in c.log_probs]), learner.cpu()


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.6}, {"temperature": 1.5, "top_p": 0.8}, {"top_k": 5, "top_p": 0.9}],
    ids=["0.6", "1.5-top-p", "top-k"],
)
def test_sampler_records_the_learners_log_probs(name, options, checkpoint):
    model = load_model(checkpoint(name))
    engine = Engine(model, max_length=64, max_sequences=5)
    sampling = Sampling(24, stop_tokens=STOPS, **options)
    pair = sampler_and_learner(model, engine, prompts_of(1, 17, 16, 35), 3, sampling)
    assert_close(*pair, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TINY)
def test_greedy_equals_transformers(name, checkpoint):
    prompts, reference = prompts_of(3, 20), oracle(checkpoint(name))
    engine = Engine(load_model(checkpoint(name)), max_length=40)
    completions = engine.generate(prompts, 1, Sampling(20, 0.0, stop_tokens=frozenset({1})))
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        expected = reference.generate(
            ids, attention_mask=mask, max_new_tokens=20, do_sample=False, use_cache=name != "gdn2"
        )
        assert [*prompt, *completion.tokens] == expected[0].tolist()


@pytest.mark.parametrize("name", available("qwen3", "mla_moe", "qwen3_next"))
def test_rollouts_follow_the_weights_with_no_sync(name, checkpoint):
    model = load_model(checkpoint(name))
    engine, prompts = Engine(model, max_length=32), prompts_of(5, 20)
    before = engine.generate(prompts, 1, Sampling(8, 0.0))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    assert engine.generate(prompts, 1, Sampling(8, 0.0)) != before
    assert_close(
        *sampler_and_learner(model, engine, prompts, 1, Sampling(8, 0.0)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", available("qwen3", "qwen3_5"))
def test_a_small_cache_changes_nothing(name, checkpoint, monkeypatch):
    model, prompts = load_model(checkpoint(name)), prompts_of(30, 7, 18, 25, 2)
    roomy = Engine(model, max_length=80).generate(prompts, 3, Sampling(50, 0.0))
    monkeypatch.setattr(Engine, "_share_out", lambda *args: (4, 9))
    tight = Engine(model, max_length=80).generate(prompts, 3, Sampling(50, 0.0))
    assert [x.tokens for x in tight] == [x.tokens for x in roomy]


def test_responses_end_at_the_first_stop_token_or_the_limit(checkpoint):
    engine = Engine(load_model(checkpoint("llama")), max_length=40, max_sequences=16)
    completions = engine.generate(prompts_of(4, 9), 40, Sampling(30, 2.0, stop_tokens=STOPS))
    assert len({len(x.tokens) for x in completions}) > 10
    for completion in completions:
        assert STOPS.isdisjoint(completion.tokens[:-1])
        assert completion.tokens[-1] in STOPS or len(completion.tokens) == 30


@pytest.mark.parametrize("name", available("qwen3", "qwen3_5_moe"))
def test_a_response_ends_where_its_own_prompt_fills_the_context(name, tmp_path):
    model = load_model(save_tiny(name, tmp_path, max_position_embeddings=32))
    engine, prompts = Engine(model, max_length=64), prompts_of(3, 20, 31)
    completions = engine.generate(prompts, 2, Sampling(24))
    assert [len(x.tokens) for x in completions] == [24, 24, 12, 12, 1, 1]
    assert_close(*sampler_and_learner(model, engine, prompts, 2, Sampling(24)), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="32 tokens; 1 to 31 fit, as the model's context has 32"):
        engine.generate(prompts_of(32), 1, Sampling(24))


@pytest.mark.parametrize(("stated", "context"), [(10, 32), (32, 32), (40, 40)])
def test_yarn_extends_the_context(stated, context, tmp_path):
    """Qwen's model cards state the unextended length, and DeepSeek's the extended one."""
    rope = YARN | {"original_max_position_embeddings": 8}
    folder = save_tiny("qwen3", tmp_path, max_position_embeddings=stated, rope_parameters=rope)
    engine = Engine(load_model(folder), max_length=64)
    (completion,) = engine.generate(prompts_of(28), 1, Sampling(20))
    assert len(completion.tokens) == context - 28


def test_the_batch_shrinks_and_ends_soon_after_its_responses_do(tmp_path, monkeypatch):
    model = load_model(save_tiny("llama", tmp_path, max_position_embeddings=300))
    engine = Engine(model, max_length=300, eager=True)
    step, sizes = engine.runner._step, []
    monkeypatch.setattr(engine.runner, "_step", lambda *x: (sizes.append(x[0]), step(*x)))
    sampling = Sampling(290, 2.0, stop_tokens=frozenset(range(9)))
    lengths = torch.tensor([len(x.tokens) for x in engine.generate(prompts_of(4), 32, sampling)])
    for done, size in enumerate(sizes):
        assert (lengths > done).sum() <= size < 2 * (lengths >= done - engine._steps).sum()


def test_each_prompt_is_prefilled_once(checkpoint, monkeypatch):
    engine = Engine(load_model(checkpoint("mla")), max_length=40, max_sequences=4)
    prefill, seen = engine.runner.prefill, []
    monkeypatch.setattr(engine.runner, "prefill", lambda x: (seen.extend(x), prefill(x)))
    prompts = prompts_of(20, 9, 17)
    engine.generate(prompts, 6, Sampling(10))
    assert [tokens for tokens, *_ in seen] == [prompt[:-1] for prompt in prompts]


def test_samples_follow_the_models_distribution(checkpoint):
    prompt, count = prompts_of(6)[0], 4000
    logits = oracle(checkpoint("llama"))(torch.tensor([prompt])).logits[0, -1].detach()
    best = (logits / 0.7).topk(8)
    engine = Engine(load_model(checkpoint("llama")), max_length=8, max_sequences=1000)
    drawn = [x.tokens[0] for x in engine.generate([prompt], count, Sampling(1, 0.7, top_k=8))]
    observed = torch.tensor([drawn.count(token) for token in best.indices.tolist()])
    expected = best.values.softmax(0) * count
    assert observed.sum() == count
    assert ((observed - expected) ** 2 / expected).sum() < 30  # Chi-squared, 7 degrees: p = 1e-4.


def test_faults_are_named(checkpoint):
    model = load_model(checkpoint("llama"))
    with pytest.raises(InputError, match="gpu_memory_utilization"):
        Engine(model, max_length=64, memory_fraction=1e-9)
    engine = Engine(model, max_length=16)
    with pytest.raises(InputError, match="9 tokens; 1 to 8 fit"):
        engine.generate(prompts_of(9), 1, Sampling(8))
    with torch.no_grad():
        model.output_weight[5] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        engine.generate([[4, 2]], 1, Sampling(8))
    model.output_weight.data = model.output_weight.data.clone()
    with pytest.raises(RuntimeError, match="weights moved"):
        engine.generate([[4, 2]], 1, Sampling(8))


@pytest.mark.gpu
@pytest.mark.parametrize("name", TINY)
def test_graphs_equal_eager_decoding_and_track_the_learner_in_bf16(name, checkpoint):
    model, prompts = load_model(checkpoint(name), torch.bfloat16), prompts_of(1, 17, 16, 35)
    graphed, eager = (Engine(model, max_length=64, eager=x) for x in (False, True))
    sampling = Sampling(24, 0.8, top_p=0.9, stop_tokens=STOPS)
    assert graphed.generate(prompts, 3, sampling) == eager.generate(prompts, 3, sampling)
    assert graphed.runner.graph_replays > 0 == eager.runner.graph_replays
    sampler, learner = sampler_and_learner(model, graphed, prompts, 3, sampling)
    assert (sampler - learner).abs().median() < 0.03


_WIDE = {
    **{"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 16},
    **{"q_lora_rank": 512, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    **{"qk_nope_head_dim": 128, "v_head_dim": 128, "index_topk": 512, "spread": 0.02},
}


@needs_dsa
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("dsa", {}), ("dsa_glm", {}), pytest.param("dsa_glm", _WIDE, marks=pytest.mark.gpu)],
)
def test_sampler_and_learner_choose_the_same_keys(name, sizes, dtype, tmp_path, monkeypatch):
    sizes = {"index_topk": 32, "index_n_heads": 32, "first_k_dense_replace": 2} | sizes
    sizes["max_position_embeddings"] = 2048
    model, topk = load_model(save_tiny(name, tmp_path, **sizes), dtype), sizes["index_topk"]
    chosen, best_keys = [], selection.best_keys

    def record(*args):
        chosen.append(best_keys(*args))
        return chosen[-1]

    monkeypatch.setattr(selection, "best_keys", record)
    monkeypatch.setattr(indexer, "best_keys", record)
    (prompt,) = prompts_of(3 * topk)
    engine = Engine(model, max_length=len(prompt) + 80, max_sequences=1, eager=True)
    (completion,) = engine.generate([prompt], 1, Sampling(80))
    sampler = [torch.cat(chosen[layer::2]) for layer in range(2)]
    chosen.clear()
    with torch.no_grad():
        log_probs(model, [torch.tensor([*prompt, *completion.tokens[:-1]])])
    # Only the queries that have more keys than top-k.
    sampler, learner = (torch.stack(x)[:, topk:] for x in (sampler, chosen))
    same = (sampler[..., None] == learner[..., None, :]).any(-1)
    print(f"\nshare of the same keys: {name}, top-k {topk}, {dtype}: {same.float().mean():.5f}")
    near_ties = same.numel() // 100_000  # Scores that differ by less than fp32's rounding.
    assert (~same).sum() <= (same.numel() // 100 if dtype == torch.bfloat16 else near_ties)


@pytest.mark.parametrize("name", available("qwen3_moe", "qwen3_5"))
def test_a_released_cache_comes_back(name, checkpoint, dtype):
    engine, prompts = Engine(load_model(checkpoint(name), dtype), max_length=64), prompts_of(5, 20)
    first = engine.generate(prompts, 2, Sampling(20), seed=1)
    graphs = dict(engine.runner._steppers)
    engine.release()
    assert not engine._cache.tokens[0].untyped_storage().nbytes()
    assert engine.generate(prompts, 2, Sampling(20), seed=1) == first
    assert engine.generate(prompts, 2, Sampling(20), seed=2) != first
    if engine._cache.tokens[0].is_cuda:
        engine.release()
        engine._cache._address = 0  # As if it came back elsewhere.
        assert engine.generate(prompts, 2, Sampling(20), seed=1) == first
        assert not set(graphs.values()) & set(engine.runner._steppers.values())


@pytest.mark.gpu
def test_a_released_cache_goes_back_to_the_card(tmp_path):
    folder = save_tiny("qwen3", tmp_path, max_position_embeddings=2**13)
    model, prompts = load_model(folder, torch.bfloat16), prompts_of(5, 20)
    engine = Engine(model, max_length=2**13, max_sequences=256)
    first = engine.generate(prompts, 2, Sampling(20), seed=1)
    held = torch.cuda.memory_reserved()
    engine.release()
    assert held - torch.cuda.memory_reserved() >= 2**30
    in_its_place = torch.full([2**30], 255, dtype=torch.uint8, device="cuda")
    assert engine.generate(prompts, 2, Sampling(20), seed=1) == first
    assert in_its_place.min() == 255


def test_bundles_hold_only_what_their_rows_share(checkpoint, monkeypatch):
    """The CPU's attention does not use them, so they are held against the page table."""
    model, attend, saved = load_model(checkpoint("qwen3")), blocks.paged_attention, []

    def checked(query, cache, pages, *rest):
        if pages.bundles:
            shared = torch.zeros_like(pages.bundles.shared)
            for row, count in pages.bundles.rows.tolist():
                rows, slots = slice(row, row + count), int(pages.bundles.shared[row])
                assert count <= 8
                shared[rows] += slots
                held = cache[pages.slots()[rows, :slots]]
                assert (held == held[:1]).all()
                assert ((pages.lengths[rows] == 0) | (pages.lengths[rows] > slots)).all()
                saved.append(slots * (count - 1))
            assert shared.equal(pages.bundles.shared)
        return attend(query, cache, pages, *rest)

    monkeypatch.setattr(blocks, "paged_attention", checked)
    engine = Engine(model, max_length=64, max_sequences=24, eager=True)
    engine.generate(prompts_of(33, 1, 32, 40), 11, Sampling(12, stop_tokens=frozenset(range(9))))
    assert max(saved) == 39 * 7
