"""A real checkpoint from the hub."""

import json
import random
from statistics import fmean

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from mcore_trainer import load_model, log_probs
from mcore_trainer.cli import main
from mcore_trainer.rollout.engine import Engine
from mcore_trainer.rollout.interface import Sampling
from support.jobs import train
from support.models import oracle, oracle_log_probs

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "Explain gravity. " * 40,
]


def chat(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def greedy(model, prompt, limit):
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=limit, do_sample=False)[0]


@torch.no_grad()
def test_log_probs_and_greedy_text_equal_transformers():
    model, tokenizer = load_model(NAME), AutoTokenizer.from_pretrained(NAME)
    reference = oracle(model.source.folder)
    prompts = [chat(tokenizer, [{"role": "user", "content": text}]) for text in QUESTIONS]
    sampling = Sampling(48, 0.0, stop_tokens=frozenset(model.source.stop_tokens()))
    ours = Engine(model, max_length=512, max_sequences=4).generate(prompts, 1, sampling)
    theirs = [greedy(reference, prompt, 48) for prompt in prompts]
    assert [[*p, *x.tokens] for p, x in zip(prompts, ours, strict=True)] == [
        x.tolist() for x in theirs
    ]
    actual = torch.cat(log_probs(model, theirs)).cpu()
    expected = torch.cat([oracle_log_probs(reference, sequence) for sequence in theirs])
    print("largest log-prob difference:", float((actual - expected).abs().max()))
    assert_close(actual, expected, atol=1e-3, rtol=0)


COLOURS = ["red", "blue", "green", "black", "white", "yellow", "brown", "pink"]
THINGS = ["car", "hat", "door", "cup", "box", "bike"]


def question(rng):
    colours, things, asked = rng.sample(COLOURS, 3), rng.sample(THINGS, 3), rng.randrange(3)
    scene = ", ".join(map(" ".join, zip(colours, things, strict=True)))
    messages = [
        {"role": "system", "content": "Name the colour."},
        {"role": "user", "content": "gray cat. cat?"},
        {"role": "assistant", "content": "gray"},
        {"role": "user", "content": f"{scene}. {things[asked]}?"},
    ]
    truth = {"ground_truth": colours[asked]}
    return {"data_source": "colours", "prompt": messages, "reward_model": truth}


@pytest.mark.timeout(3600)
def test_it_learns_a_short_answer_task_and_exports(tmp_path):
    rng = random.Random(0)
    rows = [question(rng) for _ in range(250)]
    for name, part in {"train": rows[50:], "test": rows[:50]}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, ground_truth, **_):\n"
        "    return solution_str == ground_truth"
    )
    settings = {
        "data.train_files": tmp_path / "train.jsonl",
        "data.val_files": tmp_path / "test.jsonl",
        "data.train_batch_size": 8,
        "data.max_prompt_length": 56,
        "data.max_response_length": 2,
        "algorithm.adv_estimator": "grpo",
        "actor_rollout_ref.model.path": NAME,
        "actor_rollout_ref.rollout.n": 8,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 8,
        "actor_rollout_ref.actor.entropy_coeff": 0,
        "actor_rollout_ref.actor.optim.lr": 1e-5,
        "reward.custom_reward_function.path": tmp_path / "reward.py",
        "trainer.total_training_steps": 30,
    }
    metrics = train([f"{key}={value}" for key, value in settings.items()], tmp_path)
    scores = [row["critic/score/mean"] for row in metrics[1:]]
    held_out = [metrics[step]["val-core/colours/acc/mean@1"] for step in (0, -1)]
    print("scores:", scores, "held out:", held_out)
    assert fmean(scores[-3:]) - fmean(scores[:3]) >= 0.3

    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    model, tokenizer = oracle(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    right = []
    for row in rows[:50]:
        prompt = chat(tokenizer, row["prompt"])
        text = tokenizer.decode(greedy(model, prompt, 2)[len(prompt) :], skip_special_tokens=True)
        right.append(text == row["reward_model"]["ground_truth"])
    assert fmean(right) == pytest.approx(held_out[1])
