"""Prompts from verl's rows, tokenised and checked before any model loads."""

from __future__ import annotations

import logging
import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from .config.schema import Data
from .errors import InputError
from .rows import read_rows

logger = logging.getLogger(__name__)

MAX_PROMPT_BYTES = 4 * 2**20
_TOKENISED_AT_ONCE = 512
_USUAL_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: array[int]
    """Held as an array: a list of a large vocabulary's tokens takes nine times the memory."""
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    origin: str
    """The file and row, for messages."""

    @property
    def tokens(self) -> list[int]:
        return list(self.ids)


@contextmanager
def _at(origin: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, TemplateError) as error:
        raise InputError(f"{origin}: {str(error).rstrip('.')}.") from error


def _field(row: dict[str, Any], *keys: str) -> Any:
    value: Any = row
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    if value is None or value != value:  # pandas writes NaN for a gap.
        raise InputError(f"{'.'.join(keys)} is missing (columns: {', '.join(row)})")
    return value


def _extra_info(row: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(extra_info := row.get("extra_info") or {}, dict):
        raise InputError("extra_info must be a mapping")
    return extra_info


def _refuse_unsupported(row: dict[str, Any]) -> None:
    for column in ("images", "videos", "audios"):
        if row.get(column):
            raise InputError(f"{column}: only text is supported")
    asks_for_tools = {
        "tools": row.get("tools"),
        "agent_name": row.get("agent_name") not in (None, "single_turn_agent"),
        "extra_info.need_tools_kwargs": _extra_info(row).get("need_tools_kwargs"),
    }
    for column, asks in asks_for_tools.items():
        if asks:
            raise InputError(f"{column}: multi-turn rollouts and tools are not supported")


def _rendered(chat: list[dict[str, Any]], tokenizer: Any, config: Data) -> str:
    text = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False, **config.apply_chat_template_kwargs
    )
    for message in chat:  # Many templates pass over a role that they do not know.
        if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
            raise InputError(
                f"{config.prompt_key}: the chat template drops the role {message['role']!r}"
            )
    return text


def _text(row: dict[str, Any], tokenizer: Any, config: Data) -> str:
    prompt = _field(row, config.prompt_key)
    is_chat = isinstance(prompt, list) and all(
        isinstance(message, dict) and isinstance(message.get(key), str)
        for message in prompt
        for key in ("role", "content")
    )
    if not is_chat and not isinstance(prompt, str):
        raise InputError(f"{config.prompt_key} must be text or a list of {{role, content}} texts")
    if not (any(message["content"] for message in prompt) if is_chat else prompt):
        raise InputError(f"{config.prompt_key} is empty")
    if is_chat:
        prompt = _rendered(prompt, tokenizer, config)
    if len(prompt.encode()) > MAX_PROMPT_BYTES:
        raise InputError(f"{config.prompt_key} is over the limit of {MAX_PROMPT_BYTES >> 20} MiB")
    return prompt


def _tokenised(
    path: Path, tokenizer: Any, config: Data
) -> Iterator[tuple[str, dict[str, Any], list[int]]]:
    """The tokenizer gets many rows at once, which it spreads over the cores."""
    rows = read_rows(path)
    while chunk := list(islice(rows, _TOKENISED_AT_ONCE)):
        # A chat template brings its own special tokens, and plain text gets the tokenizer's.
        texts: dict[bool, list[str]] = {False: [], True: []}
        plain = [isinstance(row.get(config.prompt_key), str) for _, row in chunk]
        for (origin, row), is_plain in zip(chunk, plain, strict=True):
            with _at(origin):
                _refuse_unsupported(row)
                texts[is_plain].append(_text(row, tokenizer, config))
        options = {"return_attention_mask": False, "verbose": False}
        tokens = {
            is_plain: iter(tokenizer(group, add_special_tokens=is_plain, **options)["input_ids"])
            for is_plain, group in texts.items()
            if group
        }
        for (origin, row), is_plain in zip(chunk, plain, strict=True):
            yield origin, row, next(tokens[is_plain])


def _truncate(tokens: list[int], config: Data) -> list[int]:
    limit = config.max_prompt_length
    if not tokens:
        raise InputError(f"{config.prompt_key} gives no tokens")
    if len(tokens) <= limit:
        return tokens
    if config.truncation == "error":
        raise InputError(
            f"{config.prompt_key} has {len(tokens)} tokens, over data.max_prompt_length={limit}. "
            "Raise that, or set data.filter_overlong_prompts or data.truncation"
        )
    head = {"left": 0, "middle": limit // 2, "right": limit}[config.truncation]
    return tokens[:head] + tokens[len(tokens) - (limit - head) :]


def _prompt(origin: str, row: dict[str, Any], tokens: list[int], config: Data) -> Prompt | None:
    if config.filter_overlong_prompts and len(tokens) > config.max_prompt_length:
        return None
    with _at(origin):
        source = str(_field(row, config.reward_fn_key))
        truth = _field(row, "reward_model", "ground_truth")
        ids = array("i", _truncate(tokens, config))
        return Prompt(ids, source, truth, _extra_info(row), origin)


def read_prompts(files: Sequence[str], tokenizer: Any, config: Data) -> list[Prompt]:
    """The usable rows of all files, in order."""
    prompts = []
    for file in files:
        found = [
            _prompt(*x, config) for x in _tokenised(Path(file).expanduser(), tokenizer, config)
        ]
        if not found:
            raise InputError(f"{file} has no rows.")
        if not (kept := [prompt for prompt in found if prompt]):
            raise InputError(
                f"{file}: every prompt is over data.max_prompt_length={config.max_prompt_length}."
            )
        if len(kept) < len(found):
            logger.warning("%s: left out %d over-long prompts.", file, len(found) - len(kept))
        prompts += kept
    return prompts


def at_most(limit: int, prompts: list[Prompt], config: Data, seed: int) -> list[Prompt]:
    """A random choice if the data is shuffled, or else the first. Below 1 there is no limit."""
    if not 0 < limit < len(prompts):
        return prompts
    return random.Random(seed).sample(prompts, limit) if config.shuffle else prompts[:limit]
