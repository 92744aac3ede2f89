"""Sends each step's metrics and generations to files, the console, TensorBoard and W&B."""

from __future__ import annotations

import json
import secrets
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from . import generations
from .config import Config
from .errors import InputError
from .generations import SHOWN, Generation, json_line
from .metrics import Metrics
from .run_folder import METRICS, TENSORBOARD

_STEP = "training/global_step"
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


def _rows(path: Path) -> Iterator[tuple[int, int]]:
    """The step and the bytes of each whole row."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        yield from ((json.loads(x)[_STEP], len(x)) for x in file if x.endswith(b"\n"))


def last_logged_step(folder: Path) -> int:
    return max((step for step, _ in _rows(folder / METRICS)), default=0)


@contextmanager
def _file(run: _Run) -> Iterator[_Sink]:
    path = run.folder / METRICS
    with path.open("a", encoding="utf-8", buffering=1) as file:
        last = -1 if run.resumed_at is None else run.resumed_at
        file.truncate(sum(size for step, size in _rows(path) if step <= last))
        yield lambda _, metrics, __: print(json_line(metrics), end="", file=file)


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

    with tqdm(
        total=run.total_steps, initial=run.resumed_at or 0, unit="step", mininterval=1
    ) as bar:
        yield log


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
    with SummaryWriter(str(run.folder / TENSORBOARD), purge_step=purged, max_queue=1000) as board:
        yield log


@contextmanager
def _wandb(run: _Run) -> Iterator[_Sink]:
    import wandb

    def log(_: int, metrics: Metrics, shown: list[list[Any]]) -> None:
        table = {_TABLE: wandb.Table(list(SHOWN), shown)} if shown else {}
        session.log({**metrics, **table})

    id_file, trainer = run.folder / _WANDB_ID, run.config.trainer
    if run.resumed_at is None or not id_file.is_file():
        id_file.write_text(secrets.token_hex(8))
    may_hold_secrets = {"reward": {"custom_reward_function": {"reward_kwargs"}}}
    with ExitStack() as stack:
        stack.callback(wandb.teardown)  # Ends its helper process.
        try:
            session = wandb.init(
                project=trainer.project_name,
                name=trainer.experiment_name,
                id=id_file.read_text(),
                resume="allow",
                dir=run.folder,
                config=run.config.model_dump(mode="json", exclude=may_hold_secrets),
            )
        except wandb.Error as error:
            raise InputError(
                f"W&B did not start: {error}\nRun `wandb login`, set WANDB_MODE=offline, or take "
                "wandb out of trainer.logger."
            ) from error
        stack.enter_context(session)
        # W&B's own counter cannot go back, so it would drop the steps that a resumed run repeats.
        session.define_metric("*", step_metric=_STEP)
        yield log


_BACKENDS = {"file": _file, "tensorboard": _tensorboard, "wandb": _wandb, "console": _console}


def check_loggers(config: Config) -> None:
    for package in {"tensorboard", "wandb"}.intersection(config.trainer.logger):
        if not find_spec(package):
            raise InputError(f"trainer.logger: {package} is not installed.")


def _dump_folder(config: Config, key: str) -> Path | None:
    if (place := getattr(config.trainer, key)) is None:
        return None
    try:
        (folder := Path(place).expanduser()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"trainer.{key}: {error}") from error
    return folder


@contextmanager
def open_loggers(
    folder: Path, config: Config, total_steps: int, resumed_at: int | None = None
) -> Iterator[Log]:
    """With `resumed_at`, the logs go on after that step, and drop what they hold beyond it."""
    run = _Run(folder, config, total_steps, resumed_at)
    dumps = {kind: _dump_folder(config, f"{kind}_data_dir") for kind in ("rollout", "validation")}

    def log(
        step: int, metrics: Metrics, made: Mapping[str, Sequence[Generation]] | None = None
    ) -> None:
        made = made or {}
        for kind, rows in made.items():
            if dump := dumps[kind]:
                generations.write(dump, step, rows)
        shown = generations.choose(made.get("validation", []), config.trainer.log_val_generations)
        for sink in sinks:
            sink(step, {_STEP: step, **metrics}, shown)

    with ExitStack() as stack:
        chosen = {"file", *config.trainer.logger}
        sinks = [stack.enter_context(x(run)) for name, x in _BACKENDS.items() if name in chosen]
        yield log
