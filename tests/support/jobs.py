"""Jobs on the demo's task: in this process with no Ray, or through the command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from mcore_trainer.config import read_config
from mcore_trainer.ppo import PPO
from mcore_trainer.train import Job

from .fp8 import tensors_of

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples/demo"
COMMAND = [sys.executable, "-m", "mcore_trainer"]


def ranks_command(count):
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ]


TWO_RANKS = ranks_command(2)


def prepare_demo(folder, seed=0, attention="mla"):
    options = f"--seed={seed}", f"--attention={attention}"
    subprocess.run([sys.executable, DEMO / "prepare.py", folder, *options], check=True)
    return [
        f"data.train_files={folder}/train.parquet",
        f"data.val_files={folder}/test.parquet",
        f"actor_rollout_ref.model.path={folder}/model",
        f"reward.custom_reward_function.path={DEMO}/reward.py",
        f"trainer.default_local_dir={folder}/run",
    ]


def local_job(overrides):
    """The job, a worker in this process, and the PPO that drives it."""
    from mcore_trainer.workers.worker import Worker

    job = Job(read_config(DEMO / "config.yaml", overrides))
    worker = Worker(job.config, job.steps)
    return job, worker, PPO(job.config, worker, job.rewards, job.tokenizer, job.stop_tokens)


def user_environment(**changes):
    """This process's environment, less the test suite's own settings and any cluster."""
    own = ("TRITON_INTERPRET", "RAY_ADDRESS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return {name: value for name, value in os.environ.items() if name not in own} | changes


def train_command(overrides, folder):
    config = str(DEMO / "config.yaml")
    return [*COMMAND, "train", config, *overrides, f"trainer.default_local_dir={folder}"]


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def state_of(checkpoint):
    """Every tensor, by its folder and name."""
    folders = {path.parent for path in Path(checkpoint).rglob("model*.safetensors")}
    assert folders
    return {str(x.relative_to(checkpoint)): tensors_of(x) for x in folders}


def train(overrides, folder):
    subprocess.run(train_command(overrides, folder), check=True, env=user_environment())
    return read_metrics(folder)


def run_python(code, **environment):
    """What the code prints in a new process; it must succeed."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, capture_output=True, text=True, env=user_environment(**environment)
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def offline_wandb(folder):
    """An environment in which W&B sends nothing, and writes only into this folder."""
    places = {f"WANDB_{x}_DIR": str(folder / x.lower()) for x in ("CACHE", "CONFIG", "DATA")}
    return places | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def with_demo_tokenizer(model, demo, folder):
    """A copy of a tiny model that a job can use."""
    shutil.copytree(read_config(None, demo).actor_rollout_ref.model.path, folder)
    return shutil.copytree(model, folder, dirs_exist_ok=True)
