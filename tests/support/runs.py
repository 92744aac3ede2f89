"""Whole runs of the demo's task, with their folders, on a worker in this process."""

import shutil
from contextlib import closing

from torch.testing import assert_close

from mcore_trainer.config import read_config
from mcore_trainer.run import Run
from mcore_trainer.train import Job
from mcore_trainer.workers.worker import Worker

from .jobs import DEMO, read_metrics, state_of

ACTOR = "actor_rollout_ref.actor"
# Three steps to an epoch, and every kind of state that a run can have.
SETTINGS = [
    *("data.train_max_samples=26", "data.train_batch_size=8", "data.val_max_samples=8"),
    *(f"{ACTOR}.{x}" for x in ("ppo_mini_batch_size=4", "shuffle=true", "optim.lr_warmup_steps=2")),
    *(f"{ACTOR}.optim.lr_decay_style=cosine", "trainer.critic_warmup=2", "trainer.test_freq=2"),
    *("algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.type=adaptive", "reward.num_workers=1"),
    *("trainer.total_training_steps=5", "trainer.save_freq=1", "trainer.resume_mode=auto"),
    "trainer.logger=[]",
]
EXACT = {"atol": 0, "rtol": 0}


class LocalWorkers(Worker):
    size, report, busy, in_step = 1, {}, 0.0, True

    def __init__(self, config):
        self._pending = config

    def start(self, steps, shared):
        super().__init__(self._pending, steps)

    def memory(self):
        return {}


def run_job(config, overrides, workers=LocalWorkers):
    """What `Job.run` does, without Ray."""
    job = Job(read_config(config, overrides))
    with closing(job.rewards), job.folder.claim() as lock:
        if not (run := Run(job, lock)).is_finished():
            run.attempt(workers(job.config))
    return job.folder.path


def run_demo(demo, folder, *overrides, **options):
    settings = [*demo, *SETTINGS, *overrides, f"trainer.default_local_dir={folder}"]
    return run_job(DEMO / "config.yaml", settings, **options)


def cut(source, folder, step):
    """A copy of a run as a kill would leave it: the logs are ahead, and a save is unfinished."""
    shutil.copytree(source, folder)
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    (folder / f"global_step_{step + 1}").rename(folder / ".unfinished-0")
    for later in range(step + 2, 6):
        shutil.rmtree(folder / f"global_step_{later}")
    return folder


def results(folder):
    timed = ("timing_s/", "perf/")
    return [{k: v for k, v in x.items() if not k.startswith(timed)} for x in read_metrics(folder)]


def steps_in(folder):
    return sorted(int(x.name.rpartition("_")[2]) for x in folder.glob("global_step_*[0-9]"))


def assert_same_end(folder, expected, step=5):
    assert_close(*(state_of(x / f"global_step_{step}") for x in (folder, expected)), **EXACT)
    assert results(folder) == results(expected)
