"""0.12 calls a private function of torch's checkpoint writer, which has gained an argument."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions, takes

from ..engine import Gate, Patch
from .source import upstream

_WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async"


def _write_item(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    return stock(*args, **{"serialization_format": SerializationFormat.TORCH_SAVE} | kwargs)


def _omits_the_format(module: ModuleType) -> bool:
    wanted = hasattr(module, "_write_item") and takes(module._write_item, "serialization_format")
    write = module.FileSystemWriterAsync.write_preloaded_data
    return wanted and not mentions(write, "SerializationFormat")


PATCHES = (
    Patch(
        name="checkpoint_writer",
        kind="fix",
        target=_WRITER,
        gate=Gate(">=0.12,<0.13", _omits_the_format),
        reason="Saving a sharded checkpoint fails: torch's writer wants a serialization_format.",
        install=lambda x, edits: edits.wrap(x, "_write_item", _write_item, only_here=True),
        upstream=upstream("0.12.3", _WRITER),
        needs=("a torch whose writer takes serialization_format",),
        layer="FileSystemWriterAsync",
    ),
)
