"""Installed outside the checkout, the commands work."""

import os
import shutil
import subprocess
import sys

import pytest

from support.jobs import DEMO, ROOT, read_metrics, user_environment

PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", f"--outdir={folder}", ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git and a clone")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_training_runs_from_an_installed_copy(source, demo, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, f"--target={site}", source(tmp_path)], check=True)
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    there = {"cwd": tmp_path, "env": user_environment(PYTHONPATH=paths)}
    code = "import mcore_compat as a, mcore_patches as b, mcore_trainer as c; print(a, b, c)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, **there).count(str(site))
        == 3
    )
    settings = [*demo, "trainer.total_training_steps=2", "trainer.default_local_dir=run"]
    subprocess.check_call(
        [site / "bin/mcore-trainer", "train", DEMO / "config.yaml", *settings], **there
    )
    assert read_metrics(tmp_path / "run")[-1]["training/global_step"] == 2
    subprocess.check_call([site / "bin/mcore-patches", "status"], **there)
