"""Reward functions, their faults, the built-in rewards and validation's statistics."""

import asyncio
import inspect
import runpy
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy
import psutil
import pytest
import torch

from mcore_trainer.config.schema import Reward
from mcore_trainer.data import Prompt
from mcore_trainer.errors import InputError
from mcore_trainer.metrics import validation_metrics
from mcore_trainer.rewards import builtin
from mcore_trainer.rewards.overlong import with_reward
from mcore_trainer.rewards.pool import Rewards
from support import verl

PROMPTS = [Prompt([1], "d", "4", {"index": row}, f"f, row {row}") for row in range(6)]
RESPONSES = list("012345")
either_kind = pytest.mark.parametrize("prefix", ["", "async "])


@pytest.fixture
def rewards(tmp_path):
    """A pool for a function with this body."""

    def rewards(body, prefix="", kwargs=None, **settings):
        arguments = "*, data_source, solution_str, ground_truth, extra_info, bonus=0"
        path = tmp_path / "r.py"
        path.write_text(
            f"import asyncio, os, re, sys, time\nseen = []\n"
            f"{prefix}def compute_score({arguments}):\n    {body}\n"
        )
        function = {"path": str(path), "reward_kwargs": kwargs or {}}
        config = Reward(custom_reward_function=function, **{"num_workers": 2} | settings)
        return closing(Rewards(config))

    return rewards


@either_kind
def test_numbers_and_dicts_come_back_in_order(prefix, rewards):
    with rewards("return solution_str == ground_truth", prefix) as pool:
        assert pool.score(PROMPTS, RESPONSES) == [
            {"score": x, "acc": x} for x in (0, 0, 0, 0, 1, 0)
        ]
    body = "return {'score': bonus, 'at': extra_info['index'], 'pred': '7', 'x': [], 'y': 10**400}"
    with rewards(body, prefix, {"bonus": 2}) as pool:
        assert pool.score(PROMPTS, RESPONSES) == [
            {"score": 2, "at": row, "pred": "7"} for row in range(6)
        ]


def test_sync_calls_run_side_by_side(rewards, tmp_path):
    body = f"""open('{tmp_path}/call' + solution_str, 'w').close()
    while sum(x.startswith('call') for x in os.listdir('{tmp_path}')) < 3: time.sleep(0.01)
    return os.getpid()"""
    with rewards(body, num_workers=3, timeout=20) as pool:
        ids = {int(x["score"]) for x in pool.score(PROMPTS, RESPONSES)}
    assert len(ids) == 3
    assert not any(map(psutil.pid_exists, ids))


def test_async_calls_overlap_and_keep_their_loop(rewards):
    body = """seen.append(asyncio.get_running_loop())
    while len(seen) % 6: await asyncio.sleep(0.01)
    return len(set(seen))"""
    with rewards(body, "async ", num_workers=1, timeout=20) as pool:
        assert {x["score"] for _ in range(2) for x in pool.score(PROMPTS, RESPONSES)} == {1}


@either_kind
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r'(?s:raised:.*r\.py", line 4.*ZeroDivisionError)'),
        ("None", "gave None, not a finite number"),
        ("float('nan')", "gave nan"),
        ("{'score': float('inf')}", "gave {'score': inf}"),
        ("'1'", "gave '1'"),
        ("{'acc': 1}", "gave {'acc': 1}"),
        ("os._exit(7)", "ended its process, with exit code 7"),
    ],
)
def test_a_fault_names_the_sample(fault, message, prefix, rewards):
    with rewards(f"return {fault} if solution_str == '3' else solution_str < '2'", prefix) as pool:
        with pytest.raises(InputError, match=rf"f, row 3 \(response: '3'\), .* function {message}"):
            pool.score(PROMPTS, RESPONSES)
        assert [x["score"] for x in pool.score(PROMPTS[:2], ["5", "0"])] == [0, 1]


@pytest.mark.parametrize(
    ("prefix", "hang"),
    [
        ("", "time.sleep(999)"),
        ("", "re.match('(a+)+b', 'a' * 99)"),
        ("async ", "await asyncio.sleep(999)"),
    ],
)
def test_a_hang_names_the_sample_and_leaves_no_process(prefix, hang, rewards):
    before = set(psutil.Process().children())
    with rewards(f"return {hang} if solution_str == '3' else 1", prefix, timeout=1) as pool:
        with pytest.raises(InputError, match=r"f, row 3 .* no answer in 1 s \(see reward.timeout"):
            pool.score(PROMPTS, RESPONSES)
        assert set(psutil.Process().children()) <= before


def test_the_timeout_is_not_for_the_whole_batch(rewards):
    with rewards("time.sleep(0.3); return 1", num_workers=1, timeout=1.5) as pool:
        assert len(pool.score(PROMPTS, RESPONSES)) == 6


def test_a_file_that_cannot_load_is_a_message(rewards):
    with pytest.raises(InputError, match=r"(?s)r\.py raised:.*No module named 'absent'"):
        rewards("return 1\nimport absent")


def test_a_hanging_call_ends_with_a_killed_driver(tmp_path):
    (tmp_path / "r.py").write_text(
        "import os, time\ndef compute_score(**_): print(os.getpid()); time.sleep(999)"
    )
    code = f"""from mcore_trainer.rewards.pool import Prompt, Reward, Rewards
config = Reward(custom_reward_function={{"path": "{tmp_path}/r.py"}}, num_workers=1)
Rewards(config).score([Prompt([1], "d", "", {{}}, "")], [""])"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as driver:
        assert int(driver.stdout.readline()) != driver.pid
        driver.kill()
        began = time.monotonic()
        assert driver.stdout.read() == b""  # Returns once no process holds the pipe.
    assert time.monotonic() - began < 30


BUILT_IN = {
    ("openai/gsm8k", "gsm8k", "1250"): [
        *("so #### 1,250", "#### 3\n#### 1250", "#### 1250\n#### 3", "#### -1250", "1250", ""),
        *("#### 1250.", "####1250", "#### 1250" + " " * 291, "#### 1250" + " " * 292),
    ],
    ("HuggingFaceH4/MATH-500", "math_reward", r"\frac{1}{2}"): [
        *(r"\boxed{\frac{1}{2}}", r"\boxed{\dfrac12}", r"\boxed{0.5}", r"$\boxed 1/2$ it is"),
        *(r"\boxed{3} no, \boxed{x = 1/2}", r"\boxed{1/2} no, \boxed{3}", r"\boxed{\frac{1}{2}"),
        *(r"$\frac{1}{2}$", r"\boxed{}", r"\boxed{\frac{1}{3}}", r"\boxed{1/2, 3}", ""),
    ],
    ("lighteval/MATH", "math_reward", r"\left( 3, \sqrt{2} \right)"): [
        *(r"\boxed{(3,\sqrt2)}", r"\boxed{(\sqrt{2}, 3)}", r"\boxed{3}"),
    ],
    ("math_dapo", "math_dapo", "1034"): [
        *("Answer: 1034", "ANSWER : $1,034$", r"Answer: $\boxed{1034}$", "Answer: x = 1034"),
        *("Answer: 1034\nAnswer: 3", r"\boxed{1034}", "Answer: 103", "Answer: 5 or 1034", "1034"),
        *("Answer: 1034\n" + " " * 300, r"\boxed{1034}" + " " * 100, "Answer: 1034 dollars", ""),
    ],
    ("aime2024", "math_dapo", "25"): ["Answer: 25", r"Answer: 25^\circ", "Answer: 52"],
}


def test_the_built_in_rewards_agree_with_verls():
    cases = [(*key, response) for key, responses in BUILT_IN.items() for response in responses]
    prompts = [Prompt([1], source, truth, {}, "") for source, _, truth, _ in cases]
    with closing(Rewards(Reward(num_workers=1))) as pool:
        ours = pool.score(prompts, [case[-1] for case in cases])
    for (_, file, truth, response), result in zip(cases, ours, strict=True):
        function = runpy.run_path(verl.root() / f"utils/reward_score/{file}.py")["compute_score"]
        theirs = function(response, truth)
        theirs = theirs if isinstance(theirs, dict) else {"score": theirs, "acc": theirs}
        assert (result["score"], result["acc"]) == (theirs["score"], theirs["acc"]), response


def test_equal_mathematics_counts_however_it_is_written():
    assert builtin.compute_score("lighteval/MATH", r"\boxed{\sqrt{8}}", r"2\sqrt{2}") == 1
    assert builtin.compute_score("openai/gsm8k", "#### 18", 18) == 1


@pytest.mark.parametrize("length", [1, 12, 13, 17, 20])
def test_the_overlong_penalty_is_verls(length):
    buffer = {"enable": True, "len": 8, "penalty_factor": 0.7, "log": True}
    options = {"overlong_buffer_cfg": buffer, "max_resp_len": 20}
    config = Reward(reward_manager={"name": "dapo"}, reward_kwargs=options)
    kind = verl.functions(
        "experimental/reward_loop/reward_manager/dapo.py",
        RewardManagerBase=type("Base", (), {"__init__": lambda *_: None}),
        inspect=inspect,
    ).DAPORewardManager
    given = options | {"overlong_buffer_cfg": SimpleNamespace(**buffer)}
    manager = kind(SimpleNamespace(reward={"reward_kwargs": given}), None, lambda **_: 0.5)
    sample = SimpleNamespace(
        batch={"responses": torch.ones(20), "attention_mask": torch.arange(20) < length},
        non_tensor_batch={"data_source": "d", "reward_model": {"ground_truth": ""}},
    )

    async def run():
        manager.loop = asyncio.get_running_loop()
        manager.tokenizer = SimpleNamespace(decode=lambda *_, **__: "")
        return await manager.run_single([sample])

    theirs = asyncio.run(run())
    expected = theirs["reward_extra_info"] | {"reward": theirs["reward_score"], "score": 0.5}
    ours = with_reward({"score": 0.5, "acc": 0.5}, length, config)
    assert ours == pytest.approx({name: float(x) for name, x in expected.items()})
    assert with_reward({"score": 0.5}, length, Reward(reward_kwargs=options))["reward"] == 0.5


def test_validation_statistics_are_what_verl_estimates():
    utils = verl.functions(
        "trainer/ppo/metric_utils.py", np=numpy, defaultdict=defaultdict, partial=partial
    )
    sources, scores = ["a"] * 100 + ["b"] * 150, torch.rand(250).tolist()
    prompts = [Prompt([1], source, "", {}, "") for source in sources]
    ours = validation_metrics(prompts, [{"reward": x, "pred": "text"} for x in scores], 5)
    theirs = utils.process_validation_metrics(sources, numpy.arange(250) // 5, {"reward": scores})
    assert len(ours) == 2 * 8
    for name, value in ours.items():
        section, source, variable, statistic = name.split("/", 3)
        error = 0.01 if "/" in statistic else 1e-12  # verl draws 1000 samples for best and worst.
        assert value == pytest.approx(theirs[source][variable][statistic], abs=error)
        assert (section == "val-core") == (statistic in ("mean@5", "best@5/mean"))


def test_validation_reports_no_mean_over_only_some_samples():
    prompts = [Prompt([1], source, "", {}, "") for source in "aab"]
    results = [{"reward": 1, "acc": 1}, {"reward": 0}, {"reward": 0.5, "acc": 0}]
    core = {k: v for k, v in validation_metrics(prompts, results, 1).items() if "-core" in k}
    assert core == {"val-core/a/reward/mean@1": 0.5, "val-core/b/acc/mean@1": 0}
