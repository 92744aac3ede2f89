"""The steps of one set of workers, with their saves, validations and logs."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from .checkpoint import Progress
from .epochs import batches
from .errors import RewardError
from .loggers import Log, last_logged_step, open_loggers
from .metrics import Metrics, timed
from .ppo import PPO
from .signals import StopRequest

if TYPE_CHECKING:
    from .train import Job
    from .workers.group import WorkerGroup


class Loop:
    """The workers hold the state of `start`."""

    def __init__(self, job: Job, workers: WorkerGroup, start: Progress, stop: StopRequest) -> None:
        config = job.config
        self._job, self._workers, self._stop, self._trainer = job, workers, stop, config.trainer
        self._done, self._saved_step = start, start.step
        self._ppo = PPO(config, workers, job.rewards, job.tokenizer, job.stop_tokens)
        if start.step:
            self._ppo.restore(start.ppo)
        self._size = config.data.train_batch_size
        self._per_epoch = len(job.prompts) // self._size
        in_epoch = min(-(-start.prompts_taken // self._size), self._per_epoch)
        self._taken = start.epoch * self._per_epoch + in_epoch
        self._batches = batches(job.prompts, config.data, config.data_seed, self._taken)

    def run(self) -> None:
        job, resumed_at = self._job, self._done.step or None
        with open_loggers(job.folder.path, job.config, job.steps, resumed_at) as log, self._stop:
            try:
                if not resumed_at and job.held_out and self._trainer.val_before_train:
                    log(0, self._ppo.validate(job.held_out), self._ppo.take_generations())
                if last_logged_step(job.folder.path) < self._done.step:
                    self._report(log)
                while self._done.step < job.steps and not self._stop.number:
                    self._step()
                    if self._is_due(self._trainer.save_freq):
                        self._save()
                    self._report(log)
            except RewardError:  # It comes before any update, so the last step is still whole.
                self._save()
                raise
            self._save()
            if self._done.step < job.steps:
                self._stop.raise_if_made()

    def _step(self) -> None:
        step, (epoch, prompts) = self._done.step + 1, next(self._batches)
        metrics: Metrics = {"training/epoch": epoch}
        busy = self._workers.busy
        with timed(metrics, "step"):
            metrics |= self._ppo.step(step, prompts)
        metrics["timing_s/workers"] = self._workers.busy - busy
        seconds = metrics["perf/time_per_step"] = metrics["timing_s/step"]
        metrics["perf/throughput"] = metrics["perf/total_num_tokens"] / seconds / self._workers.size
        self._taken += 1
        next_epoch, in_epoch = divmod(self._taken, self._per_epoch)
        self._done = replace(
            self._done,
            step=step,
            epoch=next_epoch,
            prompts_taken=in_epoch * self._size,
            ppo=self._ppo.state(),
            metrics=metrics | self._workers.memory(),
        )

    def _save(self) -> None:
        if self._saved_step < self._done.step:
            saving = self._job.folder.saving(self._done, self._trainer.max_actor_ckpt_to_keep)
            with timed(self._done.metrics, "save_checkpoint"), saving as folder:
                self._workers.save(folder)
            self._saved_step = self._done.step

    def _report(self, log: Log) -> None:
        metrics = dict(self._done.metrics)
        if self._job.held_out and self._is_due(self._trainer.test_freq):
            with timed(metrics, "testing"):
                metrics |= self._ppo.validate(self._job.held_out)
        log(self._done.step, metrics, self._ppo.take_generations())

    def _is_due(self, frequency: int) -> bool:
        step = self._done.step
        return step == self._job.steps or (frequency > 0 and step % frequency == 0)
