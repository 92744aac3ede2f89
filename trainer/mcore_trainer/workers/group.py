"""The driver's handle on the workers: it splits a batch over them and joins what they return."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import psutil
import ray
import torch

from ..batch import Batch, Fields, reunite
from ..config import Config
from ..errors import InputError, JobError, WorkerDied
from ..rollout.interface import Completion, Sampling
from ..spans import balanced
from .cluster import Cluster
from .host import Host, Report
from .placement import Plan
from .transport import send_tensors_as_arrays

logger = logging.getLogger(__name__)

_GRACE_S = 5


def check_agreement(reports: Sequence[Report]) -> None:
    """Workers on different code would average gradients of different functions."""
    first = reports[0]
    for rank, report in enumerate(reports):
        if differing := [x for x in first | report if first.get(x) != report.get(x)]:
            details = "; ".join(f"{x}: {first.get(x)} and {report.get(x)}" for x in differing)
            raise InputError(f"Workers 0 and {rank} differ in {details}. Make their nodes alike.")


def _results(calls: list[Any]) -> list[Any]:
    """Raises the first error at once: the other ranks may be waiting for the one that failed."""
    pending = calls
    try:
        while len(pending) > 1:
            finished, pending = ray.wait(pending)
            ray.get(finished)
        return ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, (InputError, JobError, OSError)):
            raise error.cause from None
        if isinstance(error.cause, FloatingPointError):
            raise JobError(str(error.cause)) from None
        # A rank may notice that its peer is gone before Ray does.
        for call in ray.wait(calls, num_returns=len(calls), timeout=_GRACE_S)[0]:
            with suppress(ray.exceptions.RayTaskError):
                ray.get(call)
        by_gloo = "gloo/transport" in str(error.cause)  # It has no class for its errors.
        if by_gloo or isinstance(
            error.cause, (torch.distributed.DistError, torch.AcceleratorError)
        ):
            raise WorkerDied(str(error)) from error
        raise


def _or_died(calls: list[Any]) -> list[Any]:
    try:
        return _results(calls)
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise WorkerDied(str(error)) from error


class WorkerGroup:
    """One worker for each GPU, from `start` until `close`."""

    def __init__(self, cluster: Cluster, plan: Plan, config: Config) -> None:
        self._cluster, self._plan, self._config = cluster, plan, config
        self.size = self._plan.nodes * self._plan.per_node
        self.busy = 0.0
        """The seconds that the slowest worker took, summed over all calls."""
        send_tensors_as_arrays()
        environment = dict(cluster.worker_environment)
        if (device := self._plan.device) == "cpu":
            cores = max(int(ray.cluster_resources()["CPU"]) // self.size, 1)
            threads = os.environ.get("OMP_NUM_THREADS", cores)
            environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
        self._reserved = self._plan.reserve()
        host: Any = ray.remote(Host)
        self._hosts = [
            host.options(**options).remote(environment, device)
            for options in self._plan.options(self._reserved)
        ]

    def start(self, total_steps: int, shared: Path) -> None:
        """Load the models. Every worker must see the file `shared`."""
        reports = _or_died([host.report.remote() for host in self._hosts])
        check_agreement(reports)
        self.report = reports[0]
        if not all(seen := _or_died([host.sees.remote(str(shared)) for host in self._hosts])):
            raise InputError(
                f"Worker {seen.index(False)} does not see {shared.parent}. All workers write "
                "checkpoints, so trainer.default_local_dir must be on storage that they share."
            )
        if self._cluster.folder:
            meeting = str(self._cluster.folder / f"ranks-{self._reserved.id.hex()}")
        else:
            (meeting,) = _or_died([self._hosts[0].open_store.remote(self.size)])
        _or_died(
            [
                host.start.remote(meeting, rank, self.size, self._config, total_steps)
                for rank, host in enumerate(self._hosts)
            ]
        )
        self._places = self._on_all("places")
        logger.info(
            "%d worker(s) on %s: megatron-core %s, %s",
            *(self.size, self._plan.device, self.report["megatron-core"]),
            self._on_all("describe")[0],
        )

    def close(self) -> None:
        for host in self._hosts:
            ray.kill(host)
        ray.util.remove_placement_group(self._reserved)

    def generate(
        self, prompts: Sequence[Sequence[int]], n: int, sampling: Sampling, step: int = 0
    ) -> list[Completion]:
        # Each prompt counts for much the same, so that the ranks get equally many.
        sizes = [len(x) + n * sampling.max_new_tokens for x in prompts]
        rows = balanced(sizes, self._shares("generate"))
        shares = [[prompts[row] for row in share] for share in rows]
        made = chain(*self._scatter("generate", shares, n, sampling, step))
        if self._config.rollout.free_cache_engine:  # The workers do so while the driver scores.
            for host in self._hosts:
                host.call.remote("release_cache")
        numbers = (row * n + sample for row in chain(*rows) for sample in range(n))
        return [x for _, x in sorted(zip(numbers, made, strict=True), key=itemgetter(0))]

    def score(self, batch: Batch, role: str) -> Fields:
        rows, answers = self._over(batch, "score", role)
        return reunite(answers, rows, batch)

    def update(self, batch: Batch, role: str) -> tuple[Fields, dict[str, float]]:
        rows, answers = self._over(batch, "update", role)
        terms, scalars = zip(*answers, strict=True)
        return reunite(terms, rows, batch), scalars[0]

    def advance_schedule(self, role: str) -> None:
        self._on_all("advance_schedule", role)

    def save(self, folder: Path) -> None:
        self._on_all("save", folder)

    def load(self, folder: Path, weights_only: bool = False) -> None:
        self._on_all("load", folder, weights_only)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Call a function of this package on each item. The workers take the items in turn."""
        calls = [
            host.call.remote("map", function, items[rank :: self.size])
            for rank, host in enumerate(self._hosts)
        ]
        shares = self._answers(calls)
        return [shares[number % self.size][number // self.size] for number in range(len(items))]

    def memory(self) -> dict[str, float]:
        """The largest figures of any worker, and the driver's own."""
        rows = _or_died([host.memory.remote() for host in self._hosts])
        sizes = {name: max(row[name] for row in rows) for name in rows[0]}
        sizes["driver_memory"] = psutil.Process().memory_info().rss / 2**30
        return {f"perf/{name}_gb": size for name, size in sizes.items()}

    def _on_all(self, method: str, *args: Any) -> list[Any]:
        return self._answers([host.call.remote(method, *args) for host in self._hosts])

    def _answers(self, calls: list[Any]) -> list[Any]:
        answers, seconds = zip(*_or_died(calls), strict=True)
        self.busy += max(seconds)
        return list(answers)

    def _shares(self, method: str) -> int:
        return sum(places[method].answers for places in self._places)

    def _over(self, batch: Batch, method: str, role: str) -> tuple[list[torch.Tensor], list[Any]]:
        rows = batch.deal(self._shares(method))
        return rows, self._scatter(method, [batch.for_role(role).select(x) for x in rows], role)

    def _scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        """The answer for each share."""
        places = [places[method] for places in self._places]
        if len(shares) < self.size:  # Several ranks read each.
            shares = [ray.put(share) for share in shares]
        calls = [
            (host.call if place.answers else host.take_part).remote(
                method, shares[place.share], *args
            )
            for host, place in zip(self._hosts, places, strict=True)
        ]
        answers = {
            x.share: y for x, y in zip(places, self._answers(calls), strict=True) if x.answers
        }
        return [answers[share] for share in range(len(shares))]
