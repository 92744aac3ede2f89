"""The demo and the GSM8K recipe."""

import json
import runpy
import subprocess
import sys
from itertools import product
from statistics import fmean

import pyarrow.parquet
import pytest

from mcore_trainer.config import read_config
from support.jobs import DEMO, ROOT, prepare_demo, train

GSM8K = ROOT / "examples/gsm8k"


def truths(demo, split):
    (file,) = getattr(read_config(DEMO / "config.yaml", demo).data, split)
    return [
        row["reward_model"]["ground_truth"] for row in pyarrow.parquet.read_table(file).to_pylist()
    ]


def test_no_constant_answer_does_well_on_the_demo(demo):
    score = runpy.run_path(DEMO / "reward.py")["compute_score"]
    seen, held_out = truths(demo, "train_files"), truths(demo, "val_files")
    assert set(seen).isdisjoint(held_out)
    for answers in (seen, held_out):
        for digits in product("0123456789", repeat=3):
            assert fmean(score("", "".join(digits), x, {})["score"] for x in answers) < 0.2


@pytest.mark.parametrize(
    ("attention", "seed"),
    [
        ("mla", 0),
        *(pytest.param("mla", seed, marks=pytest.mark.slow) for seed in (1, 2)),
        *(pytest.param(x, 0, marks=pytest.mark.slow) for x in ("dsa", "gdn", "gdn2")),
    ],
)
def test_the_demo_learns(attention, seed, tmp_path):
    seeds = [f"data.seed={seed}", f"actor_rollout_ref.rollout.seed={seed}"]
    rows = train([*prepare_demo(tmp_path, seed, attention), *seeds], tmp_path)
    held_out, seen = "val-aux/reverse/reward/mean@1", "critic/score/mean"
    assert max(rows[0][held_out], rows[1][seen]) < 0.2
    assert min(rows[-1][held_out], fmean(row[seen] for row in rows[-5:])) > 0.8


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("2 + 3 = 5\n#### 1,250", 1),
        ("#### $1250.00, from 5 boxes", 1),
        ("So 1300-1250 is wrong; it is 1250.", 1),
        ("1250\n#### 125", 0),
        ("#### -1250", 0),
        ("1250 ####", 0),
        ("", 0),
    ],
)
def test_gsm8k_reward(response, expected):
    score = runpy.run_path(GSM8K / "reward.py")["compute_score"]
    result = score("", response, "1,250", {})
    assert result["score"] == result["acc"] == expected


def test_gsm8k_reward_pays_for_format_only_where_the_answer_is_right():
    score = runpy.run_path(GSM8K / "reward.py")["compute_score"]
    results = [score("", x, "7", {}, unmarked_score=0.8) for x in ("#### 7", "7", "#### 8", "####")]
    assert [(x["score"], x["acc"], x["format"]) for x in results] == [
        (1, 1, 1),
        (0.8, 1, 0),
        (0, 0, 1),
        (0, 0, 0),
    ]


def test_gsm8k_preparation_and_config(tmp_path):
    problem = {"question": "How many legs have two cats?", "answer": "2 * 4 = 8\n#### 8"}
    (tmp_path / "in.jsonl").write_text(json.dumps(problem))
    files = [tmp_path / "in.jsonl", tmp_path / "out.parquet"]
    subprocess.run([sys.executable, GSM8K / "prepare.py", *files], check=True)
    (row,) = pyarrow.parquet.read_table(files[1]).to_pylist()
    assert row["reward_model"]["ground_truth"] == "8"
    assert row["prompt"][0]["content"].startswith(problem["question"])
    assert read_config(GSM8K / "config.yaml").has_reference
    assert 7473 % read_config(GSM8K / "smollm2.yaml").data.train_batch_size == 0
