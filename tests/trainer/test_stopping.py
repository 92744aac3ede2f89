"""Whatever ends a job, its finished steps are saved."""

import os
import pty
import signal
import subprocess
import time

import pytest
import torch

from mcore_trainer import loop
from mcore_trainer.errors import JobError
from mcore_trainer.run_folder import RunFolder
from mcore_trainer.signals import Interrupted
from support.jobs import DEMO, read_metrics, train_command, user_environment
from support.runs import LocalWorkers, assert_same_end, steps_in

BY_DEFAULT = "trainer.save_freq=-1"


def acting(action, at_step=3):
    """Workers that call `action` with themselves before the rollout of a step."""

    class Acting(LocalWorkers):
        def generate(self, prompts, n, sampling, step=0, **options):
            if step == at_step:
                action(self)
            return super().generate(prompts, n, sampling, step, **options)

    return Acting


def raising(error):
    def action(*_, **__):
        raise error

    return action


@pytest.mark.parametrize(
    "names", ["SIGHUP SIGHUP", "SIGUSR1 SIGTERM", "SIGUSR2", "SIGQUIT", "SIGXCPU", "SIGINT SIGINT"]
)
def test_a_signal_ends_the_job_after_its_step_is_saved(names, run_in, tmp_path, caplog):
    """Two signals at once are one request, which a wrapper has passed on."""
    numbers = [signal.Signals[name] for name in names.split()]
    before = {x: signal.signal(x, raising(SystemExit("not caught"))) for x in set(numbers)}
    workers = acting(lambda _: [signal.raise_signal(x) for x in numbers], at_step=1)
    try:
        with pytest.raises(Interrupted) as stop:
            run_in(tmp_path, BY_DEFAULT, workers=workers)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert (stop.value.exit_code, steps_in(tmp_path)) == (128 + numbers[0], [1])
    assert f"Step 1 is saved in {tmp_path}/global_step_1" in caplog.text


def test_a_second_ctrl_c_stops_at_once(run_in, tmp_path, caplog):
    def insist(_):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.3)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        run_in(tmp_path, "trainer.save_freq=2", workers=acting(insist, at_step=4))
    assert steps_in(tmp_path) == [2]
    assert "Steps 3 to 3 are not saved" in caplog.text


@pytest.mark.parametrize("error", [JobError("out of memory"), OSError("gone"), KeyError("a bug")])
def test_any_error_costs_no_finished_step(error, run_in, unbroken, tmp_path, caplog):
    settings = "trainer.save_freq=2", "trainer.max_actor_ckpt_to_keep=1"
    with pytest.raises(type(error)):
        run_in(tmp_path, *settings, workers=acting(raising(error), at_step=4))
    assert steps_in(tmp_path) == [2, 3]
    assert f"Step 3 is saved in {tmp_path}/global_step_3" in caplog.text
    assert_same_end(run_in(tmp_path), unbroken)


def test_an_error_between_two_updates_is_saved_and_said_to_be_so(run_in, tmp_path, caplog):
    def exhaust(worker):
        worker.learners["actor"].model.register_forward_pre_hook(
            lambda *_: raising(torch.OutOfMemoryError())() if torch.is_grad_enabled() else None
        )

    with pytest.raises(JobError, match="Out of GPU memory in the actor's update"):
        run_in(tmp_path, BY_DEFAULT, workers=acting(exhaust))
    assert steps_in(tmp_path) == [2]
    assert "also holds 2 update(s) of the failed step" in caplog.text


def test_weights_that_an_optimizer_left_half_changed_are_not_saved(run_in, tmp_path, caplog):
    def tear(worker):
        worker.learners["critic"].optimizer.megatron.step = raising(torch.OutOfMemoryError())

    with pytest.raises(JobError, match="Out of GPU memory"):
        run_in(tmp_path, "trainer.save_freq=2", workers=acting(tear, at_step=4))
    assert steps_in(tmp_path) == [2]
    assert "broke off half-way" in caplog.text


@pytest.fixture
def saves(run_in, tmp_path, monkeypatch):
    """Runs on a clock that only steps and saves move. Gives what each step finds in the folder."""

    def saves(step_minutes, save_minutes, *settings, failing=False):
        now, found = [0.0], []

        class Timed(LocalWorkers):
            def generate(self, prompts, n, sampling, step=0, **options):
                now[0] += 60 * step_minutes * bool(step)
                found.extend([steps_in(tmp_path)] * bool(step))
                return super().generate(prompts, n, sampling, step, **options)

            def save(self, folder):
                now[0] += 60 * save_minutes
                if failing and len(found) < 5:
                    raise OSError("No space left on device")
                super().save(folder)

        monkeypatch.setattr(loop, "monotonic", lambda: now[0], raising=False)
        run_in(tmp_path, BY_DEFAULT, *settings, workers=Timed)
        return [*found[1:], steps_in(tmp_path)]

    return saves


def test_one_rolling_checkpoint_is_kept_by_default(saves):
    assert saves(16, 0) == [[], [2], [2], [4], [5]]


def test_a_rolling_checkpoint_displaces_none_that_the_user_asked_for(saves):
    settings = "trainer.save_freq=2", "trainer.max_actor_ckpt_to_keep=1"
    assert saves(31, 0, *settings) == [[1], [2], [2, 3], [4], [5]]


def test_slow_rolling_saves_come_less_often(saves):
    assert saves(31, 4) == [[1], [1], [1], [4], [5]]


def test_a_rolling_save_that_fails_ends_nothing(saves, caplog):
    assert saves(31, 0, failing=True) == [[], [], [], [], [5]]
    assert "goes on without its rolling checkpoint" in caplog.text


@pytest.mark.parametrize("console", ["pipe", pytest.param("terminal", marks=pytest.mark.slow)])
def test_a_job_whose_console_closes_saves_its_step(console, demo, tmp_path):
    """Ctrl-C ends a `tee` before the job, and a terminal that closes hangs up on all of it."""
    (reward := tmp_path / "reward.py").write_text(
        f"import runpy, time\nscore = runpy.run_path('{DEMO}/reward.py')['compute_score']\n"
        "def compute_score(**row):\n    time.sleep(0.005)\n    print(end='.')\n"
        "    return score(**row)"
    )
    settings = [*demo, "trainer.device=cpu", f"reward.custom_reward_function.path={reward}"]
    (tmp_path / "math.py").write_text("raise ImportError")  # It must not replace Python's.
    ours, theirs = os.pipe() if console == "pipe" else pty.openpty()
    number = signal.SIGINT if console == "pipe" else signal.SIGHUP
    job = subprocess.Popen(
        train_command(settings, folder := tmp_path / "run"),
        cwd=tmp_path,
        env=user_environment(),
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
    )
    os.close(theirs)
    try:
        while True:
            assert os.read(ours, 4096), "The job ended early."
            if (path := folder / "metrics.jsonl").exists() and path.read_text().count("\n") > 1:
                break
        os.close(ours)
        os.killpg(job.pid, number)
        assert job.wait(300) == 128 + number
    finally:
        job.kill()
    last = read_metrics(folder)[-1]["training/global_step"]
    assert 0 < RunFolder(folder).newest().progress.step == last < 100
