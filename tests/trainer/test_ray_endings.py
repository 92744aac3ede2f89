"""How a job and its private Ray end, by a signal or with one of Ray's processes."""

import os
import re
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from mcore_trainer.run_folder import RunFolder
from support.jobs import read_metrics, train_command
from support.processes import alive, steps_logged, watch

NAMES = "INT TERM HUP QUIT USR1 USR2 XCPU ALRM VTALRM PWR"


def watch_training(demo, folder, then, **environment):
    command = train_command([*demo, "trainer.device=cpu", "data.val_files=null"], folder)
    return watch(command, lambda: steps_logged(folder) > 0, then, **environment)


def to_the_group(job, number):
    os.killpg(job.pid, number)


def to_each_process(job, number):
    """The others get every other signal too, none of which may end them."""
    for process in job.children(recursive=True):
        for name in NAMES.split():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.Signals[f"SIG{name}"])
    job.send_signal(number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (to_the_group, signal.SIGHUP),
        (to_each_process, signal.SIGTERM),
        pytest.param(to_the_group, signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(to_each_process, signal.SIGUSR1, marks=pytest.mark.slow),
    ],
)
def test_a_signal_leaves_a_checkpoint_and_no_process(send, number, demo, tmp_path):
    watched = watch_training(demo, tmp_path, lambda job: send(job, number))
    assert watched.code == 128 + number
    last = read_metrics(tmp_path)[-1]["training/global_step"]
    assert 0 < RunFolder(tmp_path).newest().progress.step == last < 100
    assert not alive(watched.processes)


@pytest.mark.slow
def test_rays_processes_end_with_a_killed_driver(demo, tmp_path, short_folder):
    watched = watch_training(demo, tmp_path, psutil.Popen.kill, RAY_TMPDIR=str(short_folder))
    assert len(watched.processes) > 4
    assert not alive(watched.processes, after_s=90)


@pytest.fixture
def short_folder():
    """Ray's sockets need a short path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_the_end_of_ray_is_a_message_and_its_logs_are_kept(name, demo, tmp_path, short_folder):
    def kill(job):
        next(x for x in job.children() if x.name() == name).kill()

    watched = watch_training(demo, tmp_path, kill, RAY_TMPDIR=str(short_folder))
    assert watched.code == 1
    assert f"mcore-trainer: Ray's {name} process has ended, with exit code -9" in watched.errors
    logs = Path(re.search(r"Ray's logs are in (.*)", watched.errors)[1])
    assert (logs / f"{name}.out").stat().st_size
    assert not alive(watched.processes, after_s=90)
