"""Installing this package is enough to patch verl's processes."""

import json
import subprocess
import sys

import pytest

from support.jobs import run_python, user_environment

WORKER = """
import json, sys
from mcore_trainer.workers.cluster import ray_cluster

def look():
    import sys
    assert "mcore_patches" not in sys.modules
    import verl
    assert "megatron.core" not in sys.modules
    import megatron.core.transformer.dot_product_attention
    return {x.name: x.state for x in sys.modules["mcore_patches"].status()}

with ray_cluster() as cluster:
    import ray
    task = ray.remote(look).options(runtime_env={"env_vars": cluster.worker_environment})
    print(json.dumps(ray.get(task.remote())))
"""


def test_a_ray_worker_that_only_imports_verl_is_patched():
    (line,) = [x for x in run_python(WORKER).splitlines() if x.startswith("{")]
    assert json.loads(line)["local_attention_packed"] == "applied"


def test_rays_setup_hook_patches_a_worker_before_verl():
    job = json.dumps({"runtime_env": {"worker_process_setup_hook": "mcore_patches.apply"}})
    code = WORKER.replace('"mcore_patches" not in', '"mcore_patches" in')
    output = run_python(code, RAY_JOB_CONFIG_JSON_ENV_VAR=job, VERL_USE_EXTERNAL_PLUGINS="none")
    assert '"local_attention_packed": "applied"' in output


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ({}, 1),
        (
            {
                "VERL_USE_EXTERNAL_PLUGINS": "none",
                "VERL_USE_EXTERNAL_MODULES": "mcore_patches.verl_plugin",
            },
            1,
        ),
        ({"VERL_USE_EXTERNAL_PLUGINS": "none"}, 0),
        ({"MCORE_PATCHES_SKIP": "all"}, 0),
    ],
    ids=["entry-point", "explicit", "no-plugins", "skip-all"],
)
def test_one_log_line_says_that_it_is_on(settings, lines):
    command = [sys.executable, "-c", "import verl"]
    done = subprocess.run(
        command, env=user_environment(**settings), capture_output=True, text=True, check=True
    )
    assert done.stderr.count("mcore-compat patches Megatron-Core") == lines
