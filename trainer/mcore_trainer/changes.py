"""What decides the course of a run, for telling the user what a resumed job does differently."""

from __future__ import annotations

import ast
import json
import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import checksums
from .config.reading import flatten
from .config.schema import WITHHELD
from .disk import absolute

if TYPE_CHECKING:
    from .train import Job

logger = logging.getLogger(__name__)

_KWARGS = "reward.custom_reward_function.reward_kwargs"


def settings_of(job: Job, steps: int) -> dict[str, Any]:
    """The settings by key, and checksums of the inputs. None of them is a secret."""
    tree = json.loads(json.dumps(job.config.recorded()))  # A checkpoint's keys are all texts.
    function = job.config.reward.custom_reward_function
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
            [x.config_json for x in job.sources.values()]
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
    """The reward function's file, and what it imports from its own folder or the working one."""
    if path is None:
        return []
    pending, sources = [first := absolute(path)], {}
    while pending:
        if (file := pending.pop()) not in sources and file.is_file():
            sources[file] = file.read_bytes()
            for module in _imports(sources[file]):
                for root in {first.parent, file.parent, Path.cwd()}:
                    pending += [root / f"{module}.py", root / module / "__init__.py"]
    return sorted(set(sources.values()))


def _imports(source: bytes) -> Iterator[str]:
    """The relative paths of the modules that a file may import, without their suffix."""
    with suppress(SyntaxError):  # The reward process reports it, if it does import the file.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                package = getattr(node, "module", None) or ""
                for alias in node.names:
                    parts = f"{package}.{alias.name}".strip(".").split(".")
                    yield from accumulate(parts, lambda above, name: f"{above}/{name}")
