"""verl's `async_save` needs a queue that 0.17 removed, and verl 0.9.1 never empties that queue.

So the checkpoint is written at once. The tracker file is then ours to write: with `async_save`,
verl's trainer leaves it to the workers.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..temporary import temporarily
from .source import MANAGER, upstream

logger = logging.getLogger(__name__)

_QUEUE_HOME = "megatron.core.dist_checkpointing.strategies.base"
_TRACKER = "latest_checkpointed_iteration.txt"


class _Synchronous:
    """A view of a checkpoint config, which may be frozen."""

    async_save = False

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


@cache
def _explain() -> None:
    logger.warning("async_save would lose checkpoints here, so they are saved synchronously.")


def _save(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    import torch.distributed as dist

    if not self.checkpoint_config.async_save:
        return stock(self, *args, **kwargs)
    _explain()
    with temporarily(self, checkpoint_config=_Synchronous(self.checkpoint_config)):
        stock(self, *args, **kwargs)
    dist.barrier()
    if self.rank == 0:
        call = inspect.signature(stock).bind(self, *args, **kwargs)
        call.apply_defaults()
        role = Path(call.arguments["local_path"]).absolute()  # RUN/global_step_N/ROLE
        (pending := role / _TRACKER).write_text(str(call.arguments["global_step"]))
        pending.replace(role.parents[1] / _TRACKER)
    return None


def _loses_checkpoints(module: ModuleType) -> bool:
    never_finalizes = hasattr(module.MegatronCheckpointManager, "_dispatch_finalize")
    has_queue = find_spec(_QUEUE_HOME) and hasattr(import_module(_QUEUE_HOME), "async_calls")
    return never_finalizes or not has_queue


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.MegatronCheckpointManager, "save_checkpoint", _save)


PATCHES = (
    Patch(
        name="verl_async_save",
        kind="fix",
        target=MANAGER,
        gate=Gate(">=0.12", _loses_checkpoints),
        reason="With async_save, verl raises or never finishes its checkpoints.",
        install=_install,
        covers=(_QUEUE_HOME, f"{_QUEUE_HOME}.async_calls"),
        upstream=upstream(MANAGER),
        needs=("verl",),
        layer="MegatronCheckpointManager",
    ),
)
