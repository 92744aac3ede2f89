"""The driver's handle on the workers: it splits a batch over them and joins what they return."""

from __future__ import annotations

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress
from operator import itemgetter
from pathlib import Path
from typing import Any

import psutil
import ray
import torch

from ..batch import Batch, Fields, Place, reunite
from ..config import Config
from ..config.schema import Reward
from ..errors import InputError, JobError
from ..rollout.interface import Completion, Sampling
from ..spans import balanced
from .calls import Calls
from .cluster import Cluster
from .host import Host, Report
from .placement import Plan
from .transport import send_tensors_as_arrays

logger = logging.getLogger(__name__)

_PATIENCE_S = 30
_CHANGE_STATE = ("update", "advance_schedule", "load")


def check_agreement(reports: Sequence[Report]) -> None:
    """Workers on different code would average gradients of different functions."""
    first = reports[0]
    for rank, report in enumerate(reports):
        if differing := [x for x in first | report if first.get(x) != report.get(x)]:
            details = "; ".join(f"{x}: {first.get(x)} and {report.get(x)}" for x in differing)
            raise InputError(f"Workers 0 and {rank} differ in {details}. Make their nodes alike.")


def _unimportable_folder() -> str | None:
    """Ray lets workers import from the driver's working folder, even if the driver does not."""
    folder = Path.cwd()
    return None if any(Path(x).absolute() == folder for x in sys.path) else str(folder)


class WorkerGroup:
    """One worker for each GPU, from `start` until `close`."""

    def __init__(self, cluster: Cluster, plan: Plan, config: Config) -> None:
        cluster.check()
        self._cluster, self._plan = cluster, plan
        # Workers compute no rewards, and the reward function's arguments may be secret.
        self._config = config.model_copy(update={"reward": Reward()})
        self.size = self._plan.nodes * self._plan.per_node
        self.busy = 0.0
        """The seconds that the slowest worker took, summed over all calls."""
        self._in_step = True
        self._places: list[dict[str, Place]] = []
        self._longest_s: dict[str, float] = defaultdict(float)
        send_tensors_as_arrays()
        environment = dict(cluster.worker_environment)
        if (device := self._plan.device) == "cpu":
            cores = max(int(ray.cluster_resources().get("CPU", 0)) // self.size, 1)
            threads = os.environ.get("OMP_NUM_THREADS", cores)
            environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(threads)}
        self._reserved = self._plan.reserve()
        # It may hold tokens, and Ray's records of an actor include arguments passed by value.
        self._environment = ray.put(environment)
        host: Any = ray.remote(Host)
        self._hosts = [
            host.options(**options).remote(
                self._environment,
                device,
                defaults=cluster.worker_defaults,
                layout=config.actor.megatron.layout,
                not_on_path=_unimportable_folder(),
            )
            for options in self._plan.options(self._reserved)
        ]

    @property
    def in_step(self) -> bool:
        """Whether the workers can take another call, such as a save after an error.

        They cannot once one has died or is still in a call, where it may wait for a rank that has
        failed, or once a call has changed only some of them.
        """
        return self._in_step

    def start(self, total_steps: int, shared: Path) -> None:
        """Load the models. Every worker must see the file `shared`."""
        reports = self._results("report", (host.report.remote() for host in self._hosts))
        check_agreement(reports)
        self.report = reports[0]
        seen = self._results("sees", (host.sees.remote(str(shared)) for host in self._hosts))
        if not all(seen):
            raise InputError(
                f"Worker {seen.index(False)} does not see {shared.parent}. All workers write "
                "checkpoints, so trainer.default_local_dir must be on storage that they share."
            )
        if self._cluster.folder:
            meeting = str(self._cluster.folder / f"ranks-{self._reserved.id.hex()}")
        else:
            (meeting,) = self._results("open_store", [self._hosts[0].open_store.remote(self.size)])
        starts = (
            host.start.remote(meeting, rank, self.size, self._config, total_steps)
            for rank, host in enumerate(self._hosts)
        )
        self._results("start", starts)
        self._places = self._on_all("places")
        logger.info(
            "%d worker(s) on %s: megatron-core %s, %s",
            *(self.size, self._plan.device, self.report["megatron-core"]),
            self._on_all("describe")[0],
        )

    def close(self) -> None:
        with suppress(JobError):  # If Ray has ended, the workers end with it.
            self._cluster.check()
            for host in self._hosts:
                ray.kill(host)
            ray.util.remove_placement_group(self._reserved)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        n: int,
        sampling: Sampling,
        step: int = 0,
        keep_routes: bool = True,
    ) -> list[Completion]:
        """A MoE model's routes stay in Ray's object store, and the completions refer to them."""
        # Each prompt counts for much the same, so that the ranks get equally many.
        sizes = [len(x) + n * sampling.max_new_tokens for x in prompts]
        rows = balanced(sizes, self._shares("generate"))
        shares = ([prompts[row] for row in share] for share in rows)
        made = chain(*self._scatter("generate", shares, n, sampling, step, keep_routes))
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
        calls = (
            host.call.remote("map", function, items[rank :: self.size])
            for rank, host in enumerate(self._hosts)
        )
        shares = self._answers("map", calls)
        return [shares[number % self.size][number // self.size] for number in range(len(items))]

    def memory(self) -> dict[str, float]:
        """The largest figures of any worker, and the driver's own."""
        rows = self._results("memory", (host.memory.remote() for host in self._hosts))
        sizes = {name: max(row[name] for row in rows) for name in rows[0]}
        sizes["driver_memory"] = psutil.Process().memory_info().rss / 2**30
        return {f"perf/{name}_gb": size for name, size in sizes.items()}

    def _on_all(self, method: str, *args: Any) -> list[Any]:
        return self._answers(method, (host.call.remote(method, *args) for host in self._hosts))

    def _answers(self, method: str, references: Iterable[Any]) -> list[Any]:
        answers, seconds = zip(*self._results(method, references), strict=True)
        self.busy += max(seconds)
        self._longest_s[method] = max(self._longest_s[method], *seconds)
        return list(answers)

    def _results(self, method: str, references: Iterable[Any]) -> list[Any]:
        """`references` makes the calls as it is read, once Ray is known to be there."""
        was_in_step, self._in_step = self._in_step, False
        self._cluster.check()  # With no raylet, Ray would end this process without a word.
        calls = Calls(list(references), self._cluster.check)
        # A rank that does not wait for the failed one ends its share in about the usual time.
        patient = method in ("generate", "score", "update", "save")
        patience_s = _PATIENCE_S + 2 * self._longest_s[method] if patient else 0
        try:
            results = calls.results(patience_s)
        except Exception:
            alike = method not in _CHANGE_STATE or len(calls.errors) == self.size
            if was_in_step and calls.all_ended and alike and self._places:
                self._in_step = self._recover()
            raise
        self._in_step = was_in_step
        return results

    def _recover(self) -> bool:
        """On a GPU a rank can leave a call while its collective still waits for another rank."""
        references = [host.call.remote("recover") for host in self._hosts]
        return Calls(references, self._cluster.check).end_within(_PATIENCE_S)

    def _shares(self, method: str) -> int:
        return sum(places[method].answers for places in self._places)

    def _over(self, batch: Batch, method: str, role: str) -> tuple[list[torch.Tensor], list[Any]]:
        rows = batch.deal(self._shares(method))
        return rows, self._scatter(method, (batch.for_role(role).select(x) for x in rows), role)

    def _scatter(self, method: str, shares: Iterable[Any], *args: Any) -> list[Any]:
        """The answer for each share. The driver holds only one of the shares at a time."""
        readers = defaultdict(list)
        for host, places in zip(self._hosts, self._places, strict=True):
            readers[places[method].share].append((host, places[method].answers))

        def calls() -> Iterator[Any]:
            for number, share in enumerate(shares):
                sent = ray.put(share) if len(readers[number]) > 1 else share
                for host, answers in readers[number]:
                    yield (host.call if answers else host.take_part).remote(method, sent, *args)

        answering = (answers for number in sorted(readers) for _, answers in readers[number])
        return list(compress(self._answers(method, calls()), answering))
