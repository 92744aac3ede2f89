"""What decides the course of a run, for telling the user what a resumed job does differently."""

from __future__ import annotations

import json
import logging
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import checksums
from .config.reading import flatten
from .config.schema import WITHHELD

if TYPE_CHECKING:
    from .train import Job

logger = logging.getLogger(__name__)

_KWARGS = "reward.custom_reward_function.reward_kwargs"


def settings_of(job: Job, steps: int) -> dict[str, Any]:
    """The settings by key, and checksums of the inputs. None of them is a secret."""
    tree, function = job.config.recorded(), job.config.reward.custom_reward_function
    trainer = tree.pop("trainer")
    kwargs = tree["reward"]["custom_reward_function"].pop("reward_kwargs")
    rows = [(x.data_source, x.ground_truth, x.extra_info) for x in job.prompts]
    return dict(flatten("", tree)) | {
        _KWARGS: {k: _marked(shown, function.reward_kwargs.get(k)) for k, shown in kwargs.items()},
        "trainer.critic_warmup": trainer["critic_warmup"],
        "the steps that the learning rate's schedule spans": steps,
        "the prompts' checksum": _crc(x.ids for x in job.prompts),
        "the checksum of the ground truths, data sources and extra_info": _crc(
            repr(row).encode() for row in rows
        ),
        "the checksum of the reward function's code": _crc(_code(function.path)),
        "the checksum of the models' config.json": checksums.of_value(
            [json.loads((x.folder / "config.json").read_bytes()) for x in job.sources.values()]
        ),
    }


def report_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [f"{k}: {before[k]} -> {v}" for k, v in now.items() if before.get(k, v) != v]
    if changes:
        logger.warning("Changed since the checkpoint:\n  %s", "\n  ".join(changes))


def _crc(pieces: Iterable[Any]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _marked(shown: Any, value: Any) -> Any:
    """Four digits of a checksum show that a withheld text has changed, and do not give it away."""
    if WITHHELD not in str(shown):
        return shown
    return f"{shown} (checksum {checksums.of_value(repr(value))[:4]})"


def _code(path: str | None) -> list[bytes]:
    """The reward function's file, and the modules beside it that it imports."""
    if path is None:
        return []
    file = Path(path).expanduser()
    finder = ModuleFinder([str(file.parent)])
    with suppress(SyntaxError, AttributeError):  # The finder fails so on a namespace package.
        finder.run_script(str(file))
    imported = {getattr(x, "__file__", None) for x in finder.modules.values()} - {None}
    return [Path(x).read_bytes() for x in sorted({str(file), *map(str, imported)})]
