"""The driver's handle on the workers: it splits a batch over them and joins what they return."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray

from ..batch import Batch, Fields, join
from ..config import Config
from ..errors import InputError
from ..rollout.interface import Completion, Sampling
from ..spans import even_runs
from .cluster import Cluster
from .host import Host, Report
from .transport import send_tensors_as_arrays

logger = logging.getLogger(__name__)


def check_agreement(reports: Sequence[Report]) -> None:
    """Workers on different code would average gradients of different functions."""
    first = reports[0]
    for rank, report in enumerate(reports):
        if differing := [x for x in first | report if first.get(x) != report.get(x)]:
            details = "; ".join(f"{x}: {first.get(x)} and {report.get(x)}" for x in differing)
            raise InputError(f"Workers 0 and {rank} differ in {details}. Make their nodes alike.")


def _plan(config: Config) -> tuple[str, int]:
    """The device and the number of workers."""
    trainer, gpus = config.trainer, int(ray.cluster_resources().get("GPU", 0))
    device = trainer.device or ("cuda" if gpus else "cpu")
    by_default = max(gpus // trainer.nnodes, 1) if device == "cuda" else 1
    size = trainer.nnodes * (trainer.n_gpus_per_node or by_default)
    if device == "cuda" and size > gpus:
        raise InputError(
            f"trainer.nnodes x trainer.n_gpus_per_node asks for {size} GPU(s), but Ray has {gpus}."
        )
    for key, update in config.updates.items():
        if update.ppo_mini_batch_size * config.rollout.n < size:
            raise InputError(f"{key}.ppo_mini_batch_size gives fewer samples than {size} workers.")
    return device, size


def _results(calls: list[Any]) -> list[Any]:
    """Raises the first error at once: the other ranks may be waiting for the one that failed."""
    pending = calls
    try:
        while len(pending) > 1:
            finished, pending = ray.wait(pending)
            ray.get(finished)
        return ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise error.cause from None
        raise


class WorkerGroup:
    """Data-parallel workers, one to a GPU."""

    def __init__(self, cluster: Cluster, config: Config, total_steps: int) -> None:
        self.device, self.size = _plan(config)
        send_tensors_as_arrays()
        environment = dict(cluster.worker_environment)
        if self.device == "cpu":
            threads = max(int(ray.cluster_resources()["CPU"]) // self.size, 1)
            environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
        host: Any = ray.remote(Host).options(num_cpus=0, num_gpus=int(self.device == "cuda"))
        self._hosts = [host.remote(environment, self.device) for _ in range(self.size)]
        reports = _results([host.report.remote() for host in self._hosts])
        check_agreement(reports)
        self.report = reports[0]
        if cluster.folder:
            meeting = str(cluster.folder / "ranks")
        else:
            meeting = ray.get(self._hosts[0].open_store.remote(self.size))
        _results(
            [
                host.start.remote(meeting, rank, self.size, config, total_steps)
                for rank, host in enumerate(self._hosts)
            ]
        )
        logger.info(
            "%d worker(s) on %s: megatron-core %s, %s",
            *(self.size, self.device, self.report["megatron-core"]),
            ray.get(self._hosts[0].call.remote("describe")),
        )

    def generate(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling
    ) -> list[Completion]:
        shares = [prompts[run] for run in even_runs([1] * len(prompts), self.size)]
        return [x for made in self._scatter("generate", shares, n, sampling) for x in made]

    def score(self, batch: Batch, role: str) -> Fields:
        return join(self._scatter("score", self._shares(batch), role))

    def update(self, batch: Batch, role: str) -> tuple[Fields, dict[str, float]]:
        terms, scalars = zip(*self._scatter("update", self._shares(batch), role), strict=True)
        return join(terms), scalars[0]

    def advance_schedule(self, role: str) -> None:
        self._scatter("advance_schedule", [role] * self.size)

    def save(self, folder: Path) -> None:
        self._scatter("save", [folder] * self.size)

    def _shares(self, batch: Batch) -> list[Batch]:
        return [batch.select(run) for run in even_runs(batch.lengths.tolist(), self.size)]

    def _scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        pairs = zip(self._hosts, shares, strict=True)
        return _results([host.call.remote(method, share, *args) for host, share in pairs])
