"""Sends each step's metrics and generations to files, the console, TensorBoard and W&B."""

from __future__ import annotations

import logging
import secrets
import sys
import tempfile
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from . import generations, metrics_file
from .config import Config
from .errors import InputError
from .generations import SHOWN, Generation
from .metrics import Metrics
from .metrics_file import STEP
from .run_folder import METRICS, TENSORBOARD

logger = logging.getLogger(__name__)

_TABLE = "val/generations"
_WANDB_ID = "wandb_run_id.txt"
_ON_THE_BAR = {
    "critic/score/mean": "score",
    "actor/entropy": "entropy",
    "response_length/mean": "length",
}

_Sink = Callable[[int, Metrics, list[list[Any]]], None]
"""Takes a step, its metrics, and the generations to show."""


class Log(Protocol):
    def __call__(
        self, step: int, metrics: Metrics, made: Mapping[str, Sequence[Generation]] | None = None
    ) -> None:
        """Step 0 is the validation before training. `made` is from `PPO.take_generations`."""


@dataclass(frozen=True)
class _Run:
    folder: Path
    config: Config
    total_steps: int
    resumed_at: int | None


def last_logged_step(folder: Path) -> int:
    return metrics_file.last_step(folder / METRICS)


@contextmanager
def _file(run: _Run) -> Iterator[_Sink]:
    file = metrics_file.Appender(run.folder / METRICS, run.resumed_at)
    yield lambda _, metrics, __: file.append(metrics)
    file.flush()


class _Bar(tqdm):
    # A failed write leaves tqdm's lock held, and the exit would wait for its monitor thread.
    monitor_interval = 0


@contextmanager
def _console(run: _Run) -> Iterator[_Sink]:
    def log(step: int, metrics: Metrics, shown: list[list[Any]]) -> None:
        for prompt, response, score in shown:
            bar.write(f"step {step}: {prompt!r} -> {response!r} scores {score:g}")
        for name, value in metrics.items():
            if name.startswith("val-core/"):
                bar.write(f"step {step}: {name} = {value:.3f}")
        brief = {short: metrics[x] for x, short in _ON_THE_BAR.items() if x in metrics}
        bar.set_postfix(brief, refresh=False)
        bar.update(step - bar.n)

    with _Bar(
        total=run.total_steps, initial=run.resumed_at or 0, unit="step", mininterval=1, miniters=1
    ) as bar:
        yield log


@contextmanager
def _quiet_writer_thread() -> Iterator[None]:
    """TensorBoard's thread hands its error to the next write, and would print a traceback too."""

    def is_writer(thread: threading.Thread | None) -> bool:
        return type(thread).__module__.startswith("tensorboard.")

    usual = threading.excepthook
    threading.excepthook = lambda failure: None if is_writer(failure.thread) else usual(failure)
    try:
        yield
    finally:
        for thread in filter(is_writer, threading.enumerate()):
            thread.join(1)
        threading.excepthook = usual


@contextmanager
def _tensorboard(run: _Run) -> Iterator[_Sink]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, metrics: Metrics, shown: list[list[Any]]) -> None:
        for name, value in metrics.items():
            board.add_scalar(name, value, step)
        if shown:
            text = "\n\n".join(
                f"{x}: {y}" for row in shown for x, y in zip(SHOWN, row, strict=True)
            )
            board.add_text(_TABLE, textwrap.indent(text, "    "), step)  # Code is not rendered.

    purged = None if run.resumed_at is None else run.resumed_at + 1
    folder = str(run.folder / TENSORBOARD)
    with _quiet_writer_thread(), SummaryWriter(folder, purge_step=purged, max_queue=1000) as board:
        yield log


@contextmanager
def _wandb(run: _Run) -> Iterator[_Sink]:
    import wandb

    def log(_: int, metrics: Metrics, shown: list[list[Any]]) -> None:
        table = {_TABLE: wandb.Table(list(SHOWN), shown)} if shown else {}
        session.log({**metrics, **table})

    id_file, trainer = run.folder / _WANDB_ID, run.config.trainer
    if run.resumed_at is None or not (id_file.is_file() and id_file.read_text().strip()):
        id_file.write_text(secrets.token_hex(8))
    with ExitStack() as stack:
        # W&B records the command line, and has no setting against that alone.
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = sys.argv[:1]
        stack.callback(wandb.teardown)  # Ends its helper process.
        try:
            session = wandb.init(
                project=trainer.project_name,
                name=trainer.experiment_name,
                id=id_file.read_text().strip(),
                resume="allow",
                dir=run.folder,
                config=run.config.recorded(),
                save_code=False,  # It includes git's diff, where a config file may hold a key.
            )
        except wandb.Error as error:
            raise InputError(
                f"W&B did not start: {error}\nRun `wandb login`, set WANDB_MODE=offline, or take "
                "wandb out of trainer.logger."
            ) from error
        stack.enter_context(session)
        # W&B's own counter cannot go back, so it would drop the steps that a resumed run repeats.
        session.define_metric("*", step_metric=STEP)
        yield log


_BACKENDS = {"file": _file, "tensorboard": _tensorboard, "wandb": _wandb, "console": _console}


def check_loggers(config: Config) -> None:
    for package in {"tensorboard", "wandb"}.intersection(config.trainer.logger):
        if not find_spec(package):
            raise InputError(f"trainer.logger: {package} is not installed.")


class _Failures:
    """Reports the first failure of each log, and lets none end the job."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    @contextmanager
    def of(self, name: str, *, refusable: bool = False) -> Iterator[None]:
        """With `refusable`, an `InputError` passes: a new run has nothing to lose yet."""
        try:
            yield
        except (Exception, SystemExit) as error:  # W&B exits if its helper process has died.
            if refusable and isinstance(error, InputError):
                raise
            if name not in self._reported:
                self._reported.add(name)
                logger.warning(
                    "Could not write %s, and training goes on. Further failures of it are not "
                    "reported. %s: %s",
                    name,
                    type(error).__name__,
                    error,
                )

    def closing(self, name: str, manager: AbstractContextManager[Any]) -> Callable[..., None]:
        def close(*raised: Any) -> None:
            with self.of(name):
                manager.__exit__(*raised)

        return close


def _dump_places(config: Config) -> dict[str, tuple[Path, str]]:
    """For each kind of dump that is wanted, its folder and the end of its files' names."""
    places = {x: getattr(config.trainer, f"{x}_data_dir") for x in ("rollout", "validation")}
    folders = {kind: Path(x).expanduser().resolve() for kind, x in places.items() if x}
    shared = len(set(folders.values())) < len(folders)
    return {
        kind: (folder, f".{kind}.jsonl" if shared and kind == "validation" else ".jsonl")
        for kind, folder in folders.items()
    }


def _make_dump_folder(kind: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"trainer.{kind}_data_dir: {error}") from error


@contextmanager
def open_loggers(
    folder: Path, config: Config, total_steps: int, resumed_at: int | None = None
) -> Iterator[Log]:
    """With `resumed_at`, the logs go on after that step, and drop what they hold beyond it."""
    run, is_new = _Run(folder, config, total_steps, resumed_at), resumed_at is None
    failures, dumps = _Failures(), _dump_places(config)
    sinks: dict[str, _Sink] = {}

    def log(
        step: int, metrics: Metrics, made: Mapping[str, Sequence[Generation]] | None = None
    ) -> None:
        made = made or {}
        shown = generations.choose(made.get("validation", []), config.trainer.log_val_generations)
        for name, sink in sinks.items():
            with failures.of(name):
                sink(step, {STEP: step, **metrics}, shown)
        for kind, (place, ending) in dumps.items():
            if kind in made:
                with failures.of(f"the {kind} dump"):
                    generations.write(place / f"{step}{ending}", step, made[kind])

    for kind, (place, _) in dumps.items():
        with failures.of(f"the {kind} dump", refusable=is_new):
            _make_dump_folder(kind, place)
    with ExitStack() as stack:
        for key, backend in _BACKENDS.items():
            if key in ("file", *config.trainer.logger):
                name, manager = METRICS if key == "file" else f"the {key} log", backend(run)
                with failures.of(name, refusable=is_new):
                    sinks[name] = manager.__enter__()
                    stack.push(failures.closing(name, manager))
        yield log
