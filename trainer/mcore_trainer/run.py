"""Where a job starts, and where it starts again after a worker has died."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .checkpoint import Checkpoint, Progress
from .config.reading import flatten
from .errors import WorkerDied
from .loggers import last_logged_step
from .loop import Loop
from .run_folder import find_checkpoint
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

    @property
    def _progress(self) -> Progress:
        return self.start.progress if self.start else Progress(0)

    @property
    def is_finished(self) -> bool:
        return min(self._progress.step, last_logged_step(self._job.folder.path)) >= self._job.steps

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
                self._stop.raise_if_made()  # The workers got the signal too.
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
        job = self._job
        workers.start(job.steps, self._shared)
        if self.start:
            workers.load(self.start.path, self._weights_only)
            what = "the weights, with a new optimizer," if self._weights_only else "the run"
            logger.warning("Resumed %s from %s", what, self.start.path)
        if not self._begun:  # Only now, so that a job that cannot start changes no file.
            job.folder.begin(job.config, workers.report, self.start)
            self._begun = True
        Loop(job, workers, replace(self._progress, settings=self._settings), self._stop).run()


def _settings(job: Job) -> dict[str, Any]:
    """What decides the course of a run. Arguments of the reward function may be secret."""
    left_out: Any = {"trainer": True, "reward": {"custom_reward_function": {"reward_kwargs"}}}
    digest = 0
    for prompt in job.prompts:
        digest = zlib.crc32(prompt.ids, digest)
    settings = dict(flatten("", job.config.model_dump(mode="json", exclude=left_out)))
    return settings | {
        "trainer.critic_warmup": job.config.trainer.critic_warmup,
        "the steps that the learning rate's schedule spans": job.steps,
        "the prompts' checksum": digest,
    }


def _report_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [f"{k}: {before[k]} -> {v}" for k, v in now.items() if before.get(k, v) != v]
    if changes:
        logger.warning("Changed since the checkpoint:\n  %s", "\n  ".join(changes))
