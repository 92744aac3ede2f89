"""The tests in `under_verl`, on verl 0.7.1, which loads the plug-in only when told to."""

import os
import subprocess
import sys

import pytest

from mcore_patches.audit import releases
from support.jobs import ROOT, user_environment

# 0.7.1 has other code for these: no recompute patch, MTP for a branch of mcore, an MLA patch on
# every release, and no FSDP among the wrappers. Its engine is not run on a GPU.
OTHER_CODE = "recompute or mtp or would_replace_ours or can_be_unwrapped or trains_alike"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mcore", "left_out"),
    [("0.16.1", f"{OTHER_CODE} or async_save"), ("0.21.0", OTHER_CODE)],  # 0.16 has its queue.
    ids=["0.16.1", "0.21.0"],
)
def test_verl_0_7_1(mcore, left_out):
    wanted = {"verl": "0.7.1", "megatron-core": mcore}
    folders = [str(releases.install(*pair, ROOT / ".cache")) for pair in wanted.items()]
    environment = user_environment(
        PYTHONPATH=os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")])),
        VERL_USE_EXTERNAL_MODULES="mcore_patches.verl_plugin",
    )

    def python(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    loaded = python("-c", "import verl; print(verl.__version__)")
    assert loaded.stdout.split() == ["0.7.1"]
    assert "mcore-compat patches Megatron-Core" in loaded.stderr
    print(python("-m", "pytest", "-q", "tests/under_verl", "-k", f"not ({left_out})").stdout)
