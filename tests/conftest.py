"""The suite runs on the GPU where there is one, and otherwise in CPU mode."""

import json
import os
import subprocess
import time
from functools import partial

import pytest
import torch

import support  # noqa: F401

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.

import mcore_compat  # noqa: E402
import mcore_trainer  # noqa: E402

mcore_trainer.initialize()

from support.patches import FAULTS_VARIABLE  # noqa: E402

GPU_PPO_STEP = "test_ppo_steps_move_actor_and_critic_but_not_the_reference[bfloat16-mla_moe]"


def pytest_addoption(parser):
    parser.addoption("--gpu-only", action="store_true", help="gpu and te tests, and one PPO step")
    parser.addoption("--deadline", type=float, help="skip what has not started by this Unix time")


def needs_gpu(item):
    return item.get_closest_marker("gpu") or item.get_closest_marker("te")


def tested_commit():
    """A copy of the tree without its history is told its commit in `TESTED_COMMIT`."""
    describe = "git describe --always --dirty 2>/dev/null"
    commit = os.environ.get("TESTED_COMMIT") or subprocess.getoutput(describe)
    return {"commit": commit} if commit else {}


def pytest_collection_modifyitems(config, items):
    if config.getoption("gpu_only"):
        items[:] = [x for x in items if x.name == GPU_PPO_STEP] + [*filter(needs_gpu, items)]


def pytest_report_header():
    return f"on {'GPU' if ON_GPU else 'CPU'}: {mcore_compat.installed()}"


def pytest_runtest_setup(item):
    if not ON_GPU and needs_gpu(item):
        pytest.skip("needs a GPU")
    if (deadline := item.config.getoption("deadline")) and time.time() > deadline:
        pytest.skip("out of time")
    if item.get_closest_marker("te") and not mcore_compat.has_te():
        pytest.skip("needs Transformer Engine")


@pytest.fixture(scope="session", autouse=True)
def faults_file(request, record_testsuite_property, tmp_path_factory):
    """With `faults_shown`, gives the JUnit XML what the matrix judges by."""
    from mcore_patches.check.stack import versions
    from support.needs import due_fixes

    record_testsuite_property("stack", json.dumps(versions() | (tested_commit() if ON_GPU else {})))
    record_testsuite_property("due", json.dumps(due_fixes(request.config.getoption("gpu_only"))))
    path = tmp_path_factory.mktemp("faults") / "shown"
    os.environ[FAULTS_VARIABLE] = str(path)
    return path


@pytest.fixture(autouse=True)
def faults_shown(request, faults_file):
    faults_file.write_text("")
    yield
    request.node.user_properties += [("fault", x) for x in set(faults_file.read_text().split())]


@pytest.fixture
def device():
    return torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture
def on_device(device):
    with device:
        yield


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny model of `support.models`, by its name."""
    from support.models import save_tiny

    root = tmp_path_factory.mktemp("models")
    return lambda name: root / name if (root / name).exists() else save_tiny(name, root / name)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Overrides that point the demo's config at a prepared model and data."""
    from support.jobs import prepare_demo

    return prepare_demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="session")
def run_in(demo):
    """Runs five short steps of the demo in a folder, with no Ray."""
    from support.runs import run_demo

    return partial(run_demo, demo)


@pytest.fixture(scope="session")
def unbroken(run_in, tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def cut_at(unbroken, tmp_path):
    from support.runs import cut

    return partial(cut, unbroken, tmp_path / "cut")
