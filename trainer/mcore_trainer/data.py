"""Prompts from verl's rows, tokenised and checked before any model loads."""

from __future__ import annotations

import json
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from jinja2 import TemplateError

from .config.schema import Data
from .errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    origin: str
    """The file and row, for messages."""


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row, with its place counted from 1."""
    if (suffix := path.suffix.lower()) not in (".parquet", ".jsonl"):
        raise InputError(f"{path}: data files must end in .parquet or .jsonl.")
    where = str(path)
    try:
        if suffix == ".parquet":
            for number, row in enumerate(pyarrow.parquet.ParquetFile(path).read().to_pylist(), 1):
                yield f"{path}, row {number}", row
        else:
            for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
                where = f"{path}, line {number}"
                if line.strip():
                    yield where, json.loads(line)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {where}: {error}") from error


def _field(row: Any, *keys: str) -> Any:
    for key in keys:
        row = row.get(key) if isinstance(row, dict) else None
    if row is None:
        raise InputError(f"{'.'.join(keys)} is missing")
    return row


def _tokens(row: Any, tokenizer: Any, config: Data) -> list[int]:
    prompt = _field(row, config.prompt_key)
    if row.get("images") or row.get("videos"):
        raise InputError("images and videos are not supported")
    if isinstance(prompt, str):
        return tokenizer.encode(prompt) if prompt else []
    is_chat = isinstance(prompt, list) and all(
        isinstance(message, dict) and isinstance(message.get(key), str)
        for message in prompt
        for key in ("role", "content")
    )
    if not is_chat:
        raise InputError(f"{config.prompt_key} must be text or a list of {{role, content}} texts")
    text = tokenizer.apply_chat_template(
        prompt, add_generation_prompt=True, tokenize=False, **config.apply_chat_template_kwargs
    )
    return tokenizer.encode(text, add_special_tokens=False)


def _truncate(tokens: list[int], config: Data) -> list[int]:
    limit = config.max_prompt_length
    if not tokens:
        raise InputError(f"{config.prompt_key} is empty")
    if len(tokens) <= limit:
        return tokens
    if config.truncation == "error":
        raise InputError(
            f"the prompt has {len(tokens)} tokens, over data.max_prompt_length={limit}. Raise "
            "that, or set data.filter_overlong_prompts or data.truncation"
        )
    head = {"left": 0, "middle": limit // 2, "right": limit}[config.truncation]
    return tokens[:head] + tokens[len(tokens) - (limit - head) :]


def _prompt(row: Any, origin: str, tokenizer: Any, config: Data) -> Prompt | None:
    tokens = _tokens(row, tokenizer, config)
    if config.filter_overlong_prompts and len(tokens) > config.max_prompt_length:
        return None
    if not isinstance(extra_info := row.get("extra_info") or {}, dict):
        raise InputError("extra_info must be a mapping")
    source, truth = _field(row, config.reward_fn_key), _field(row, "reward_model", "ground_truth")
    return Prompt(_truncate(tokens, config), str(source), truth, extra_info, origin)


def read_prompts(files: Sequence[str], tokenizer: Any, config: Data) -> list[Prompt]:
    """The usable rows of all files, in order."""
    prompts = []
    for file in files:
        found = []
        for origin, row in _rows(Path(file).expanduser()):
            try:
                found.append(_prompt(row, origin, tokenizer, config))
            except (ValueError, TypeError, TemplateError) as error:
                raise InputError(f"{origin}: {error}.") from error
        kept = [prompt for prompt in found if prompt]
        if len(kept) < len(found):
            logger.warning("%s: left out %d over-long prompts.", file, len(found) - len(kept))
        if not kept:
            raise InputError(f"{file} has no usable rows.")
        prompts += kept
    return prompts


def batches(prompts: list[Prompt], config: Data, seed: int) -> Iterator[tuple[int, list[Prompt]]]:
    """Epoch numbers and full batches, without end. As in verl, an epoch's remainder is left out."""
    size, shuffler = config.train_batch_size, random.Random(seed)
    for epoch in count():
        order = shuffler.sample(prompts, len(prompts)) if config.shuffle else prompts
        for start in range(0, len(order) - size + 1, size):
            yield epoch, order[start : start + size]
