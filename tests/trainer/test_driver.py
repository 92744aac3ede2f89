"""The driver's part of a step, with a worker in this process."""

import json
import math
from array import array
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from mcore_trainer.config import read_config
from mcore_trainer.data import Prompt
from mcore_trainer.errors import InputError
from mcore_trainer.generations import texts_of
from mcore_trainer.loggers import open_loggers
from mcore_trainer.ppo import PPO
from mcore_trainer.rewards.pool import Rewards
from mcore_trainer.rollout.interface import Completion
from support.jobs import DEMO, local_job, read_metrics

ACTOR, CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"
GRPO = "algorithm.adv_estimator=grpo"


@pytest.fixture
def job_with(demo):
    small = ["data.train_batch_size=8", f"{ACTOR}.ppo_mini_batch_size=8", "reward.num_workers=1"]
    return lambda *settings: local_job(
        [*demo, *small, f"{ACTOR}.megatron.dtype=float32", *settings]
    )


def results(metrics):
    return {name: value for name, value in metrics.items() if not name.startswith("timing_s")}


def test_a_restored_driver_takes_the_unbroken_ones_next_step(job_with):
    adaptive = "algorithm={use_kl_in_reward: true, kl_ctrl: {type: adaptive, horizon: 100}}"
    settings = [adaptive, f"{ACTOR}.shuffle=true", f"{ACTOR}.ppo_mini_batch_size=2"]

    def second_step(restore):
        job, worker, ppo = job_with(*settings)
        ppo.step(1, job.prompts[:8])
        if restore:
            state = json.loads(json.dumps(ppo.state()))
            ppo = PPO(job.config, worker, job.rewards, job.tokenizer, job.stop_tokens)
            ppo.restore(state)
        return results(ppo.step(2, job.prompts[8:16]))

    unbroken = second_step(restore=False)
    assert unbroken["actor/reward_kl_penalty_coeff"] < 0.001
    assert second_step(restore=True) == pytest.approx(unbroken, rel=1e-4, abs=1e-6)


def test_a_bad_reward_stops_the_step_before_any_update(job_with, tmp_path):
    (tmp_path / "r.py").write_text("def compute_score(**_): return float('nan')")
    job, worker, ppo = job_with(f"custom_reward_function.path={tmp_path}/r.py")
    weights = [x for learner in worker.learners.values() for x in learner.model.parameters()]
    before = [x.detach().clone() for x in weights]
    with pytest.raises(InputError, match=r"train\.parquet, row 4 .* gave nan"):
        ppo.step(1, job.prompts[3:11])
    assert all(map(torch.equal, weights, before))


def test_rollout_correction_reaches_the_update(job_with):
    def step(*settings):
        """The sampler claims twice the probability that each token has."""
        job, worker, ppo = job_with(f"{ACTOR}.entropy_coeff=0", *settings)
        generate = worker.generate

        def overconfident(*args):
            completions = generate(*args)
            for x in completions:
                x.log_probs = [value + torch.tensor(2).log().item() for value in x.log_probs]
            return completions

        worker.generate = overconfident
        return ppo.step(1, job.prompts[:8])

    plain, weighted = step(), step(f"{CORRECTION}.rollout_is=token")
    assert weighted["rollout_corr/rollout_is_mean"] == pytest.approx(0.5, rel=1e-4)
    assert weighted["actor/grad_norm"] == pytest.approx(plain["actor/grad_norm"] / 2, rel=1e-4)
    bypassed = step(f"{CORRECTION}.bypass_mode=true")
    assert bypassed["actor/ppo_kl"] == pytest.approx(0.6931, abs=1e-3)
    assert "timing_s/old_log_prob" not in bypassed
    long_only = step(f"{CORRECTION}={{rollout_rs: seq_sum_k1, rollout_rs_threshold: '5_9'}}")
    assert 0 < long_only["rollout_corr/rollout_rs_masked_fraction"] < 1
    assert long_only["critic/advantages/mean"] == pytest.approx(0, abs=1e-6)
    assert 0 < long_only["actor/grad_norm"] != plain["actor/grad_norm"]
    nothing = f"{CORRECTION}={{rollout_rs: token_k1, rollout_rs_threshold: 1.5}}"
    assert step(nothing, "algorithm.adv_estimator=grpo")["actor/grad_norm"] == 0
    with pytest.raises(InputError, match=r"Widen .*rollout_rs_threshold"):
        step(nothing)


def warnings_in(caplog):
    return [x.message for x in caplog.records if x.name.startswith("mcore_trainer")]


@pytest.fixture
def reward(tmp_path):
    """The setting for a function that returns this expression."""

    def reward(expression):
        signature = "compute_score(solution_str, ground_truth, key=None, **_)"
        (tmp_path / "r.py").write_text(f"def {signature}: return {expression}")
        return f"custom_reward_function.path={tmp_path}/r.py"

    return reward


@pytest.mark.parametrize(
    ("score", "settings", "message"),
    [
        ("0", [], "Step 1: all rewards are 0"),
        ("-1", [GRPO], "Step 1: all rewards are -1"),
        ("ord(ground_truth[0]) * 0.7", [GRPO], "within every group are equal"),
        ("len(set(solution_str))", [GRPO, "trainer.critic_warmup=3"], "GRPO has no critic"),
    ],
)
def test_a_job_that_learns_nothing_says_so_once(score, settings, message, reward, job_with, caplog):
    job, _, ppo = job_with(reward(score), f"{ACTOR}.entropy_coeff=0", *settings)
    steps = [ppo.step(number, job.prompts[:8]) for number in (1, 2)]
    (warning,) = warnings_in(caplog)
    assert message in warning
    assert not any(x.get("actor/grad_norm") for x in steps)


@pytest.mark.parametrize("bypass", [False, True])
def test_a_large_sampler_gap_is_reported_and_bf16s_is_not(bypass, job_with, caplog):
    job, worker, ppo = job_with(f"{CORRECTION}.bypass_mode={bypass}")
    generate = worker.generate

    def step(usual, largest):
        def inexact(*args):
            completions = generate(*args)
            for x in completions:
                x.log_probs = [value - usual for value in x.log_probs]
            completions[0].log_probs[0] -= largest - usual
            return completions

        worker.generate = inexact
        ppo.step(1, job.prompts[:8])
        return warnings_in(caplog)

    assert step(0.02, 1) == []
    (warning,) = step(2, 2)
    assert "log-probs is 2.00 on average" in warning


@pytest.mark.filterwarnings("error:var")
def test_a_batch_of_one_token_is_a_step_like_any_other(job_with):
    ones = ["data.train_batch_size", "data.max_response_length", "actor_rollout_ref.rollout.n"]
    ones += [f"{x}.ppo_mini_batch_size" for x in (ACTOR, "critic")]
    job, _, ppo = job_with(*(f"{x}=1" for x in ones))
    metrics = ppo.step(1, job.prompts[:1])
    assert all(map(math.isfinite, metrics.values()))
    assert metrics["critic/advantages/max"] == 0


@pytest.fixture
def scored(demo, reward):
    """The dump of a validation in which the model says these words. `<think>` is special."""
    words = ["a", "<think>", "</think>", "<eos>", "<pad>"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({x: i for i, x in enumerate(words)}, "a")),
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens=words[1:3],
    )

    def scored(responses, expression, *settings):
        settings = [*demo, reward(expression), "reward.num_workers=1", *settings]
        config = read_config(DEMO / "config.yaml", [*settings, "trainer.log_val_generations=1"])
        said = [Completion(array("q", map(words.index, x.split()))) for x in responses]
        with closing(Rewards(config.reward)) as rewards:
            sampler = SimpleNamespace(generate=lambda *_, **__: said)
            ppo = PPO(config, sampler, rewards, tokenizer, frozenset({3}))
            ppo.validate([Prompt(array("q", [0]), "d", "", {}, "")] * len(said))
        return ppo.take_generations()["validation"]

    return scored


def test_special_tokens_can_reach_the_reward_but_not_the_stop_token(scored, caplog):
    responses = ["<think> a </think> a <eos>", "<think> a", "<eos>"]
    expression = "{'score': '</think>' in solution_str, 'seen': solution_str}"
    rows = scored(responses, expression, "reward.skip_special_tokens=false")
    assert [x["seen"] for x in rows] == ["<think> a </think> a", "<think> a", ""]
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("response", "expression", "warns"),
    [
        ("a <eos>", "'</think>' in solution_str", True),
        ("<think> a </think> <eos>", "'think' in solution_str", True),
        ("a <pad> <eos>", "'<eos>' in solution_str", False),
    ],
)
def test_removed_tags_are_reported_where_they_matter(response, expression, warns, scored, caplog):
    assert scored([response], expression)[0]["output"] == "a"
    assert ["reward.skip_special_tokens=false" in x for x in warnings_in(caplog)] == [True] * warns


def test_a_dump_holds_no_secret_that_the_reward_returned(scored):
    key = "custom_reward_function.reward_kwargs.key=hush"
    (row,) = scored(["a"], "{'score': 0, 'error': f'401 for {key}'}", key)
    assert row["error"] == "401 for ???"


def test_a_token_beyond_the_vocabulary_reads_as_nothing():
    assert texts_of([array("q", [100, 9999, 101, 1])], ByT5Tokenizer()) == ["ab"]


class Shouting(PreTrainedTokenizerFast):
    def _decode(self, *args, **kwargs):
        return super()._decode(*args, **kwargs).upper()


@pytest.mark.parametrize(
    ("kind", "cleans", "text"),
    [
        (PreTrainedTokenizerFast, False, "a ."),
        (PreTrainedTokenizerFast, True, "a."),
        (Shouting, False, "A ."),
    ],
)
def test_responses_read_as_the_tokenizer_has_them(kind, cleans, text):
    backend = Tokenizer(models.WordLevel({"a": 0, ".": 1, "<eos>": 2}, "a"))
    options = {"eos_token": "<eos>", "clean_up_tokenization_spaces": cleans}
    responses = [array("q", [0, 1, 2]), array("q", [2])]
    assert texts_of(responses, kind(tokenizer_object=backend, **options)) == [text, ""]


def test_generations_are_written_out_with_the_reward_that_was_trained_on(job_with, tmp_path):
    job, _, ppo = job_with(
        *(f"trainer.{x}_data_dir={tmp_path}/{x}" for x in ("rollout", "validation")),
        "actor_rollout_ref.rollout.ignore_eos=true",
        "reward_model.reward_manager=dapo",
        "reward_model.reward_kwargs={max_resp_len: 4, overlong_buffer_cfg: {enable: true, len: 2}}",
    )
    with open_loggers(tmp_path, job.config, 2) as log:
        log(0, ppo.validate(job.held_out[:5]), ppo.take_generations())
        log(1, ppo.step(1, job.prompts[:8]), ppo.take_generations())
    written = {
        str(path.relative_to(tmp_path)): [json.loads(x) for x in path.read_text().splitlines()]
        for path in tmp_path.glob("*/*.jsonl")
    }
    assert {x: len(written[x]) for x in written} == {"validation/0.jsonl": 5, "rollout/1.jsonl": 32}
    rows = written["rollout/1.jsonl"]
    for row in rows:
        assert (row["input"], row["step"]) == (row["gts"][::-1] + "=", 1)
        right = sum(a == b for a, b in zip(row["output"], row["gts"], strict=False))
        assert row["score"] == pytest.approx(right / 3 - 0.5)
    mean = sum(row["score"] for row in rows) / 32
    assert read_metrics(tmp_path)[1]["critic/score/mean"] == pytest.approx(mean)
