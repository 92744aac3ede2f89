"""Starts a job's workers, and starts new ones after a worker has died."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from . import resume
from .changes import report_changes, settings_of
from .checkpoint import Progress
from .checksums import in_threads
from .epochs import Position, last_step
from .errors import InputError, WorkerDied
from .loggers import last_logged_step
from .loop import Loop
from .signals import StopRequest

if TYPE_CHECKING:
    from .train import Job
    from .workers.cluster import Cluster
    from .workers.group import WorkerGroup

logger = logging.getLogger(__name__)


class Run:
    """`shared` is a file in the run's folder, which every worker must see."""

    def __init__(self, job: Job, shared: Path) -> None:
        self._job, self._shared, self._trainer = job, shared, job.config.trainer
        self._stop = StopRequest()
        self._begun = False
        self.start, self._origin = resume.choose_start(self._trainer, job.folder)
        """New workers take the run up at `start`."""
        self._weights_only = self._trainer.resume_weights_only
        done = self._progress
        position = Position(done.epoch, done.prompts_taken)
        self.steps = last_step(len(job.prompts), job.config, done.step, position)
        if self.start and done.step >= self.steps and not job.folder.points_to(self.start):
            raise InputError(
                f"{self.start.path} is at step {done.step}, and the job ends at step {self.steps}. "
                "Raise trainer.total_epochs or trainer.total_training_steps, or export it."
            )
        self._settings = settings_of(job, self.steps)
        report_changes(done.settings, self._settings)
        job.folder.protect(_inputs(job), done.step, self.steps)

    @property
    def _progress(self) -> Progress:
        return self.start.progress if self.start else Progress(0)

    def is_finished(self) -> bool:
        """A finished run of another model is refused, since the user would take it for theirs."""
        config, logged = self._job.config, last_logged_step(self._job.folder.path)
        if not self.start or min(self._progress.step, logged) < self.steps:
            return False
        bases = resume.base_models(config, in_threads)
        resume.check_base_models(self.start, config, bases, in_threads)
        return True

    def finish(self, cluster: Cluster) -> None:
        from .workers.group import WorkerGroup
        from .workers.placement import Plan

        config, limit = self._job.config, self._trainer.max_restarts
        plan, restarts = Plan.of(config), 0
        while True:
            try:
                with closing(WorkerGroup(cluster, plan, config)) as workers:
                    return self.attempt(workers)
            except WorkerDied as error:
                self._stop.raise_if_made()  # The workers may have been killed on purpose.
                newest = self._job.folder.newest() if self._begun else None
                if newest and newest.progress.step > self._progress.step:
                    self.start, self._weights_only, restarts = newest, False, 0
                if (restarts := restarts + 1) > limit:
                    raise WorkerDied(
                        f"A worker died, and trainer.max_restarts={limit} allows no further "
                        f"restart without a new checkpoint. {error}"
                    ) from error
                logger.error("A worker died; restart %d of %d. %s", restarts, limit, error)

    def attempt(self, workers: WorkerGroup) -> None:
        job, config = self._job, self._job.config
        workers.start(self.steps, self._shared)
        bases = resume.base_models(config, workers.map)
        if self.start:
            resume.check_base_models(self.start, config, bases, workers.map)
            resume.check_files(self.start, config, workers.map, weights_only=self._weights_only)
            workers.load(self.start.path, self._weights_only)
            what = "the weights, with a new optimizer," if self._weights_only else "the run"
            logger.warning("Resumed %s from %s", what, self.start.path)
        if not self._begun:  # Only now, so that a job that cannot start changes no file.
            job.folder.begin(config, workers.report, self.start)
            self._begun = True
        start = replace(
            self._progress, settings=self._settings, base_models=bases, origin=self._origin
        )
        Loop(job, workers, start, self.steps, self._stop).run()


def _inputs(job: Job) -> dict[str, list[str]]:
    """The files and folders that the job reads, by their keys."""
    config = job.config
    single = {resume.MODEL_KEYS[role]: x for role, x in resume.model_paths(config).items()} | {
        "trainer.resume_from_path": config.trainer.resume_from_path,
        "reward.custom_reward_function.path": config.reward.custom_reward_function.path,
    }
    return {key: [path] for key, path in single.items() if path} | {
        "data.train_files": config.data.train_files,
        "data.val_files": config.data.val_files or [],
    }
