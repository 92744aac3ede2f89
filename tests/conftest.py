"""The suite runs on the GPU where there is one, and otherwise in CPU mode."""

import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.

import mcore_compat  # noqa: E402
import mcore_trainer  # noqa: E402

mcore_trainer.initialize()


def pytest_report_header():
    return f"on {'GPU' if ON_GPU else 'CPU'}: {mcore_compat.installed()}"


def pytest_runtest_setup(item):
    if not ON_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("te")):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("te") and not mcore_compat.has_te():
        pytest.skip("needs Transformer Engine")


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
