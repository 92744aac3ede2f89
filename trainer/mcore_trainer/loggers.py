"""Sends each step's metrics to `metrics.jsonl`, the progress bar and TensorBoard."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

from .metrics import Metrics
from .run_folder import METRICS, TENSORBOARD

_ON_THE_BAR = {
    "critic/score/mean": "score",
    "actor/entropy": "entropy",
    "response_length/mean": "length",
}


@contextmanager
def open_loggers(
    folder: Path, backends: Collection[str], total_steps: int
) -> Iterator[Callable[[int, Metrics], None]]:
    """Yields `log(step, metrics)`. Step 0 is the validation before training."""
    with ExitStack() as stack:
        file = stack.enter_context((folder / METRICS).open("w"))
        bar = stack.enter_context(
            tqdm(total=total_steps, unit="step", mininterval=1, disable="console" not in backends)
        )
        board = None
        if "tensorboard" in backends:
            from torch.utils.tensorboard import SummaryWriter

            board = stack.enter_context(SummaryWriter(str(folder / TENSORBOARD), max_queue=1000))

        def log(step: int, metrics: Metrics) -> None:
            metrics = {"training/global_step": step, **metrics}
            strict = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
            print(json.dumps(strict), file=file, flush=True)
            for name, value in metrics.items():
                if board:
                    board.add_scalar(name, value, step)
                if name.startswith("val-core/") and not bar.disable:
                    bar.write(f"step {step}: {name} = {value:.3f}")
            shown = {short: metrics[x] for x, short in _ON_THE_BAR.items() if x in metrics}
            bar.set_postfix(shown, refresh=False)
            bar.update(step > 0)

        yield log
