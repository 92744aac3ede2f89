"""Reward functions, their faults, the built-in rewards and validation's statistics."""

import asyncio
import inspect
import os
import runpy
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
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
from mcore_trainer.signals import STOP_SIGNALS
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
        ("-1e39", r"gave the score -1e\+39, which would overflow"),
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


def test_a_score_whose_square_overflows_is_refused(rewards):
    with rewards("return float(solution_str)", num_workers=1) as pool:
        assert pool.score(PROMPTS[:1], ["-1e9"])[0]["score"] == -1e9
        with pytest.raises(InputError, match="overflow"):
            pool.score(PROMPTS[:1], ["2e19"])


def driver_of(function, folder, response="", timeout=300, **streams):
    """A process that scores one response, and exits with its score."""
    (folder / "r.py").write_text(f"import os, signal, sys, time\n{function}")
    code = f"""from mcore_trainer.rewards.pool import Prompt, Reward, Rewards
function = {{"path": "{folder}/r.py"}}
config = Reward(custom_reward_function=function, num_workers=1, timeout={timeout})
exit(int(Rewards(config).score([Prompt([1], "d", "", {{}}, "")], [{response!r}])[0]["score"]))"""
    return subprocess.Popen([sys.executable, "-c", code], **streams)


@pytest.mark.timeout(120)
def test_a_hanging_call_ends_with_a_killed_driver(tmp_path):
    function = "def compute_score(**_): print(os.getpid()); time.sleep(999)"
    with driver_of(function, tmp_path, stdout=subprocess.PIPE) as driver:
        child = psutil.Process(int(driver.stdout.readline()))
        driver.kill()
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)


def test_a_function_may_print_anything_to_a_closed_console(tmp_path):
    function = """def compute_score(solution_str, **_):
    print(solution_str * 99999), print(solution_str, file=sys.stderr)
    return 7 + os.system("echo from a child")"""
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as closed:
        assert driver_of(function, tmp_path, "é\ud800", stdout=closed, stderr=closed).wait() == 7


@pytest.mark.slow
def test_the_time_that_a_job_is_suspended_is_no_hang(tmp_path):
    function = """def compute_score(**_):
    time.sleep(0.1)
    os.kill(os.getppid(), signal.SIGSTOP), time.sleep(2), os.kill(os.getppid(), signal.SIGCONT)
    time.sleep(0.1)
    return 7"""
    assert driver_of(function, tmp_path, timeout=1.5).wait() == 7


@pytest.mark.timeout(60)
def test_a_stopped_process_with_a_full_pipe_is_a_message(rewards):
    with rewards("return os.getpid()", num_workers=1, timeout=1) as pool:
        os.kill(pid := int(pool.score(PROMPTS[:1], [""])[0]["score"]), signal.SIGSTOP)
        with pytest.raises(InputError, match=r"f, row 0 .* no answer in 1 s"):
            pool.score(PROMPTS, [x * 2**20 for x in RESPONSES])
    assert not psutil.pid_exists(pid)


def test_a_crash_is_seen_though_a_forked_child_lives_on(rewards):
    body = "os._exit(7) if os.fork() else time.sleep(999)"
    with (
        rewards(body, num_workers=1, timeout=20) as pool,
        pytest.raises(InputError, match="code 7"),
    ):
        pool.score(PROMPTS, RESPONSES)


def test_processes_outlast_a_schedulers_signals_but_their_children_do_not(rewards):
    body = """import multiprocessing, subprocess
    os.kill(os.getpid(), int(solution_str))
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
    forked.start(), forked.terminate(), forked.join()
    (program := subprocess.Popen(["sleep", "20"])).terminate()
    return {"score": forked.exitcode, "program": program.wait()}"""
    with rewards(body, num_workers=1) as pool:
        for number in STOP_SIGNALS:
            assert pool.score(PROMPTS[:1], [str(int(number))]) == [{"score": -15, "program": -15}]


def test_the_working_folder_hides_no_standard_module(rewards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("math", "random", "inspect", "statistics"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not the standard module')")
    with rewards("import statistics; return statistics.mean([1, 3])", num_workers=1) as pool:
        assert pool.score(PROMPTS[:1], [""])[0]["score"] == 2


def test_modules_beside_the_file_and_in_the_working_folder_import(rewards, tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("x = 1")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/here.py").write_text("x = 2")
    monkeypatch.chdir(tmp_path / "work")
    with rewards("import beside, here; return beside.x + here.x", num_workers=1) as pool:
        assert pool.score(PROMPTS[:1], [""])[0]["score"] == 3


@pytest.mark.parametrize(
    "fault",
    [
        "raise OSError(f'401 for {bonus}')",
        "raise OSError('401 for ' + bonus['headers'][0].split()[1][:-3])",
        "import urllib.parse; raise OSError('401 ' + urllib.parse.urlencode(bonus))",
        "return {'401': bonus['password'], 'key': os.environ['JUDGE_API_KEY']}",
        "sys.exit(f'401 for {bonus}')",
    ],
)
def test_a_fault_shows_no_secret(fault, rewards, capfd, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "hush-of-the-environment")
    kwargs = {"bonus": {"headers": ["Bearer sk-0123456789hush9876543210"], "password": "hush\\/1"}}
    with rewards(fault, kwargs=kwargs, num_workers=1) as pool, pytest.raises(InputError) as caught:
        pool.score(PROMPTS[:1], [""])
    shown = str(caught.value) + capfd.readouterr().err
    assert "401" in shown
    assert "hush" not in shown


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


@pytest.fixture(scope="module")
def built_in():
    """The built-in score of one response."""
    with closing(Rewards(Reward(num_workers=1, timeout=60))) as pool:

        def score(response, truth, source="lighteval/MATH"):
            return pool.score([Prompt([1], source, truth, {}, "")], [response])[0]["score"]

        yield score


@pytest.mark.parametrize("truth", ["1800.0", 1800.0, "1,800.00", " 1800\n", "$1800", 1800])
def test_a_gsm8k_truth_is_a_number_however_it_was_saved(truth, built_in):
    answers = ["1800", "1,800", "1800.0", "1800.01", "180", "1.8.0", ","]
    assert [built_in(f"#### {x}", truth, "openai/gsm8k") for x in answers] == [1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ("0.0000002", r"2 \times 10^{-7}", "0.0000001"),
        (2e-7, "0.00000020", "0"),
        ("1.0000002", "1.00000020", "1.0000001"),
        (r"\frac{1}{700000}", "0.0000014286", "0.000001"),
        (r"1.5 \times 10^{-27}", r"15 \cdot 10^{-28}", r"1.6 \times 10^{-27}"),
        (r"\frac{1}{2^{99}}", "2^{-99}", r"\frac{1}{2^{100}}"),
        ("(0.0000002, 1)", "(0.00000020, 1)", "(0.0000001, 1)"),
        (r"\frac13", "0.333333", "0.3333334"),
        (0.1 + 0.2, "0.3", "0.3000001"),
        ("2^{200000} + 1", "1 + 2^{200000}", "2^{200000}"),
    ],
)
def test_small_differences_count(truth, right, wrong, built_in):
    assert [built_in(rf"\boxed{{{x}}}", truth) for x in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "answer",
    [
        *("1E999999999", "1.5E-999,999,999", "9^{9^{9^{9}}}", "(9^{9^{9^9}}, 1)", "10^{10^{10}}"),
        *("999999999!", "((9!)!)!", r"\Gamma(10^{12})", r"\binom{999999999}{499999999}"),
        *("(x+y+z)^{900}", "e^{e^{e^{e^{9}}}}", r"\prod_{k=1}^{10^9} k", "((9^{999})^{999})^{999}"),
        *(
            r"\begin{pmatrix} 2^{10^{12}} \\ 1 \end{pmatrix}",
            "1/0",
            "\ud800",
            "\0",
            "x^" * 99 + "x",
        ),
        *("9" * 10**5, "0." + "9" * 10**5, "(" * 99 + "1" + ")" * 99, "$" * 10**5, "{" * 10**5),
    ],
    ids=lambda x: ascii(x[:24]),
)
def test_a_monstrous_answer_is_wrong_by_its_text_alone(answer, built_in, capfd):
    assert built_in(rf"\boxed{{{answer}}}", "7") == 0
    assert built_in(f"Answer: {answer}", "7", "math_dapo") == -1
    assert built_in(f"#### {answer}", "7", "openai/gsm8k") == 0
    assert not capfd.readouterr().err  # A limit that is reached is reported there.


@pytest.mark.slow
def test_an_answer_that_only_the_backstop_ends_is_wrong(built_in, capfd):
    assert built_in(r"\boxed{(a+b+c+d+f+g+h)^{29}}", "7") == 0
    assert built_in(r"\boxed{14/2}", "7") == 1
    assert "scored it wrong" in capfd.readouterr().err


def test_the_backstop_bounds_time_and_memory_and_blames_no_other_call(monkeypatch):
    from mcore_trainer.rewards import limits

    monkeypatch.setattr(limits, "CPU_SECONDS", 0.3)
    limited = limits.Limited(eval)
    for code in ("9**9**9", "len(bytes(2**31))"):
        with pytest.raises(limits.OverLimit):
            limited(code)
    pid = limited("__import__('os').getpid()")
    for number in STOP_SIGNALS:
        os.kill(pid, number)
    assert limited("__import__('time').sleep(0.5) or __import__('os').getpid()") == pid
    os.kill(pid, signal.SIGKILL)
    assert limited("1 + 1") == 2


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
