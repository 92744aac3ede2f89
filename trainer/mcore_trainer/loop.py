"""The steps of one set of workers, with their saves, validations and logs."""

from __future__ import annotations

import logging
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from .checkpoint import Progress, write_manifest
from .epochs import Position, batches
from .errors import JobError, WorkerDied
from .loggers import Log, last_logged_step, open_loggers
from .metrics import Metrics, timed
from .ppo import PPO
from .signals import StopRequest

if TYPE_CHECKING:
    from .train import Job
    from .workers.group import WorkerGroup

logger = logging.getLogger(__name__)

_WORK_PER_SAVE = 20  # Rolling saves then take under 5% of the time.


class Loop:
    """The workers hold the state of `start`, and `steps` is the last step."""

    def __init__(
        self, job: Job, workers: WorkerGroup, start: Progress, steps: int, stop: StopRequest
    ) -> None:
        config = job.config
        self._job, self._workers, self._stop, self._trainer = job, workers, stop, config.trainer
        self._done, self._saved_step, self._steps = start, start.step, steps
        self._ppo = PPO(config, workers, job.rewards, job.tokenizer, job.stop_tokens)
        if start.step:
            self._ppo.restore(start.ppo)
        position = Position(start.epoch, start.prompts_taken)
        self._batches = batches(job.prompts, config.data, config.data_seed, position)
        self._plan_rolling_save(last_took=0)

    def run(self) -> None:
        job, resumed_at = self._job, self._done.step or None
        loggers = open_loggers(job.folder.path, job.config, self._steps, resumed_at)
        with loggers as log, self._stop.deferred():
            try:
                self._train(log)
                self._save()
            except Exception as error:
                if not isinstance(error, WorkerDied):
                    self._rescue()
                raise
            finally:
                self._say_what_is_saved()
            if self._done.step < self._steps:
                self._stop.raise_if_made()

    def _train(self, log: Log) -> None:
        job = self._job
        if not self._done.step and job.held_out and self._trainer.val_before_train:
            log(0, self._ppo.validate(job.held_out), self._ppo.take_generations())
        if last_logged_step(job.folder.path) < self._done.step:
            self._report(log)
        while self._done.step < self._steps and not self._stop.number:
            self._step()
            if self._stop.number or self._is_due(self._trainer.save_freq):
                self._save()
            elif self._trainer.rolling_save_minutes and monotonic() >= self._rolling_due:
                self._save_rolling()
            self._report(log)

    def _step(self) -> None:
        step, draw = self._done.step + 1, next(self._batches)
        metrics: Metrics = {"training/epoch": draw.epoch}
        busy = self._workers.busy
        with timed(metrics, "step"):
            metrics |= self._ppo.step(step, draw.prompts)
        metrics["timing_s/workers"] = self._workers.busy - busy
        seconds = metrics["perf/time_per_step"] = metrics["timing_s/step"]
        metrics["perf/throughput"] = metrics["perf/total_num_tokens"] / seconds / self._workers.size
        self._done = replace(
            self._done,
            step=step,
            epoch=draw.next.epoch,
            prompts_taken=draw.next.taken,
            ppo=self._ppo.state(),
            metrics=metrics,
        )
        metrics |= self._workers.memory()

    def _save(self, *, rolling: bool = False, prune: bool = True) -> None:
        folder, done = self._job.folder, self._done
        if self._saved_step < done.step:
            started = monotonic()
            try:
                with timed(done.metrics, "save_checkpoint"), folder.saving(done.step) as staging:
                    self._workers.save(staging)
                    write_manifest(staging, done, self._workers.map)
                    if rolling:
                        folder.mark_rolling(staging)
                self._saved_step = done.step
                if prune:
                    folder.prune(self._trainer.max_actor_ckpt_to_keep)
            finally:
                self._plan_rolling_save(last_took=monotonic() - started)

    def _plan_rolling_save(self, last_took: float) -> None:
        wait = max(60 * self._trainer.rolling_save_minutes, _WORK_PER_SAVE * last_took)
        self._rolling_due = monotonic() + wait

    def _save_rolling(self) -> None:
        """To stop for a failed save would lose the very steps that it was meant to keep."""
        try:
            self._save(rolling=True)
        except JobError as error:
            if isinstance(error, WorkerDied) or not self._workers.in_step:
                raise
            logger.error("The job goes on without its rolling checkpoint. %s", error)

    def _rescue(self) -> None:
        """Save after an error. Earlier checkpoints stay, since the weights may be its cause."""
        try:
            if self._workers.in_step and self._saved_step < self._done.step:
                self._save(prune=False)
                if updates := self._ppo.unfinished_updates:
                    logger.warning(
                        "The checkpoint also holds %d update(s) of the failed step.", updates
                    )
        except Exception as error:  # The first error is the one to end with.
            logger.error("%s", error)

    def _say_what_is_saved(self) -> None:
        done, saved = self._done.step, self._saved_step
        if saved < done:
            logger.error("Steps %d to %d are not saved.", saved + 1, done)
        if saved and (path := self._job.folder.place_of(saved)).exists():
            logger.warning("Step %d is saved in %s", saved, path)

    def _report(self, log: Log) -> None:
        metrics = dict(self._done.metrics)
        if self._job.held_out and self._is_due(self._trainer.test_freq):
            with timed(metrics, "testing"):
                metrics |= self._ppo.validate(self._job.held_out)
        log(self._done.step, metrics, self._ppo.take_generations())

    def _is_due(self, frequency: int) -> bool:
        step = self._done.step
        return step == self._steps or (frequency > 0 and step % frequency == 0)
