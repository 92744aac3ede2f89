"""A job's loop: from where it resumes, through steps, saves and restarts, to its end."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .checkpoint import Checkpoint, Progress
from .config.reading import flatten
from .data import Prompt, batches
from .errors import InputError, JobError, WorkerDied
from .loggers import Log, open_loggers
from .metrics import Metrics, timed
from .ppo import PPO
from .run_folder import find_checkpoint
from .signals import Interrupted, StopRequest

if TYPE_CHECKING:
    from .train import Job
    from .workers.cluster import Cluster
    from .workers.group import WorkerGroup

logger = logging.getLogger(__name__)


class Run:
    """`shared` is a file in the run's folder, which every worker must see."""

    def __init__(self, job: Job, shared: Path) -> None:
        self._job, self._shared, self._trainer = job, shared, job.config.trainer
        self._settings = _settings(job)
        self._stop = StopRequest()
        self._begun = False
        self.start: Checkpoint | None = None
        """Where new workers take the run up."""
        if self._trainer.resume_mode == "resume_path":
            self.start = find_checkpoint(str(self._trainer.resume_from_path))
        elif self._trainer.resume_mode == "auto":
            self.start = job.folder.newest()
        self._weights_only = self._trainer.resume_weights_only
        if self.start:
            self.start.check_resumable()
            _report_changes(self.start.progress.settings, self._settings)

    def finish(self, cluster: Cluster) -> None:
        from .workers.group import WorkerGroup
        from .workers.placement import Plan

        config, limit = self._job.config, self._trainer.max_restarts
        plan, restarts = Plan.of(config), 0
        while True:
            start = self.start
            try:
                with closing(WorkerGroup(cluster, plan, config)) as workers:
                    self._prepare(workers)
                    return self._train(workers)
            except WorkerDied as error:
                self._stop.raise_if_made()  # The workers got the signal too.
                restarts = 1 + (restarts if self.start is start else 0)
                if restarts > limit:
                    raise WorkerDied(
                        f"A worker died, and trainer.max_restarts={limit} allows no further "
                        f"restart without a new checkpoint. {error}"
                    ) from error
                logger.error("A worker died; restart %d of %d. %s", restarts, limit, error)

    def _prepare(self, workers: WorkerGroup) -> None:
        workers.start(self._job.steps, self._shared)
        if self.start:
            workers.load(self.start.path, self._weights_only)
            what = "the weights, with a new optimizer," if self._weights_only else "the run"
            logger.warning("Resumed %s from %s", what, self.start.path)
        if not self._begun:  # Only now, so that a job that cannot start changes no file.
            self._job.folder.begin(self._job.config, workers.report, self.start)
            self._begun = True

    def _train(self, workers: WorkerGroup) -> None:
        job, config = self._job, self._job.config
        ppo = PPO(config, workers, job.rewards, job.tokenizer, job.stop_tokens)
        done = self._saved_step()
        if self.start:
            ppo.restore(self.start.progress.ppo)
        stream = batches(job.prompts, config.data, config.data_seed, done)
        with open_loggers(job.folder.path, config, job.steps, done or None) as log, self._stop:
            if job.held_out and self._trainer.val_before_train and not done:
                log(0, ppo.validate(job.held_out), ppo.take_generations())
            for step in range(done + 1, job.steps + 1):
                if self._stop.number:
                    if self._saved_step() < step - 1:
                        with self._saving(step - 1, ppo) as folder:
                            workers.save(folder)
                    self._stop.raise_if_made()
                metrics = self._step(step, ppo, *next(stream), workers.size) | workers.memory()
                self._record(step, ppo, workers, metrics, log)

    def _step(self, step: int, ppo: PPO, epoch: int, prompts: list[Prompt], size: int) -> Metrics:
        metrics: Metrics = {"training/epoch": epoch}
        with timed(metrics, "step"):
            metrics |= ppo.step(step, prompts)
        seconds = metrics["perf/time_per_step"] = metrics["timing_s/step"]
        metrics["perf/throughput"] = metrics["perf/total_num_tokens"] / seconds / size
        return metrics

    def _record(
        self, step: int, ppo: PPO, workers: WorkerGroup, metrics: Metrics, log: Log
    ) -> None:
        """The step is logged before its checkpoint counts, so a resumed run lacks no row."""
        with ExitStack() as stack:
            if self._is_due(step, self._trainer.save_freq):
                with timed(metrics, "save_checkpoint"):
                    workers.save(stack.enter_context(self._saving(step, ppo)))
            failure = None
            if self._job.held_out and self._is_due(step, self._trainer.test_freq):
                try:
                    with timed(metrics, "testing"):
                        metrics |= ppo.validate(self._job.held_out)
                except (InputError, JobError, Interrupted) as error:
                    failure = error  # It must not cost the checkpoint.
            log(step, metrics, ppo.take_generations())
        if failure:
            raise failure

    @contextmanager
    def _saving(self, step: int, ppo: PPO) -> Iterator[Path]:
        folder, keep = self._job.folder, self._trainer.max_actor_ckpt_to_keep
        with folder.saving(Progress(step, ppo.state(), self._settings), keep) as staging:
            yield staging
        self.start, self._weights_only = folder.newest(), False

    def _saved_step(self) -> int:
        return self.start.progress.step if self.start else 0

    def _is_due(self, step: int, frequency: int) -> bool:
        return step == self._job.steps or (frequency > 0 and step % frequency == 0)


def _settings(job: Job) -> dict[str, Any]:
    """What decides the course of a run. Arguments of the reward function may be secret."""
    left_out: Any = {"trainer": True, "reward": {"custom_reward_function": {"reward_kwargs"}}}
    digest = 0
    for prompt in job.prompts:
        digest = zlib.crc32(prompt.ids, digest)
    settings = dict(flatten("", job.config.model_dump(mode="json", exclude=left_out)))
    return settings | {"the prompts' checksum": digest}


def _report_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [f"{k}: {before[k]} -> {v}" for k, v in now.items() if before.get(k, v) != v]
    if changes:
        logger.warning("Changed since the checkpoint:\n  %s", "\n  ".join(changes))
