"""Prompts from verl's rows, tokenised and checked before any model loads."""

from __future__ import annotations

import logging
import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from jinja2 import TemplateError

from .config.schema import Data
from .data_files import data_files
from .errors import InputError
from .messages import Chat, chat_or_text
from .models.source import Source
from .rows import json_value, read_rows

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


def _optional(row: dict[str, Any], column: str) -> Any:
    """None for a gap, for which pandas writes NaN."""
    value = row.get(column)
    return value if value == value else None


def _nested(row: dict[str, Any], column: str) -> Any:
    """For a column of mappings or lists, which people store as JSON where their shapes vary."""
    value = _optional(row, column)
    return json_value(value) if isinstance(value, str) else value


def _required(value: Any, name: str, row: dict[str, Any]) -> Any:
    if value is None:
        raise InputError(f"{name} is missing (columns: {', '.join(row)})")
    return value


def _field(row: dict[str, Any], column: str) -> Any:
    return _required(_optional(row, column), column, row)


def _ground_truth(row: dict[str, Any]) -> Any:
    section = _nested(row, "reward_model")
    truth = _optional(section, "ground_truth") if isinstance(section, dict) else None
    return _required(truth, "reward_model.ground_truth", row)


def _extra_info(row: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(extra_info := _nested(row, "extra_info") or {}, dict):
        raise InputError("extra_info must be a mapping")
    return extra_info


def _refuse_unsupported(row: dict[str, Any]) -> None:
    for column in ("images", "videos", "audios"):
        if _nested(row, column):
            raise InputError(f"{column}: only text is supported")
    asks_for_tools = {
        "tools": _nested(row, "tools"),
        "agent_name": _optional(row, "agent_name") not in (None, "", "single_turn_agent"),
        "extra_info.need_tools_kwargs": _optional(_extra_info(row), "need_tools_kwargs"),
    }
    for column, asks in asks_for_tools.items():
        if asks:
            raise InputError(f"{column}: multi-turn rollouts and tools are not supported")


def _rendered(chat: Chat, tokenizer: Any, config: Data) -> str:
    text = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False, **config.apply_chat_template_kwargs
    )
    for message in chat:  # Many templates pass over a role that they do not know.
        if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
            raise InputError(
                f"{config.prompt_key}: the chat template drops the role {message['role']!r}"
            )
    return text


def _text(row: dict[str, Any], tokenizer: Any, config: Data) -> tuple[str, bool]:
    """The prompt as the tokenizer gets it, and whether it was plain text."""
    prompt = chat_or_text(_field(row, config.prompt_key), config.prompt_key)
    text = prompt if isinstance(prompt, str) else _rendered(prompt, tokenizer, config)
    if len(text.encode()) > MAX_PROMPT_BYTES:
        raise InputError(f"{config.prompt_key} is over the limit of {MAX_PROMPT_BYTES >> 20} MiB")
    return text, isinstance(prompt, str)


def _encoded(texts: list[str], is_plain: bool, tokenizer: Any) -> list[list[int]]:
    """A chat template brings its own special tokens, and plain text gets the tokenizer's."""
    options = {"add_special_tokens": is_plain, "return_attention_mask": False, "verbose": False}
    added, *encoded = tokenizer(["", *texts], **options)["input_ids"]
    # A text that starts with the BOS token does not get a second one.
    return [ids[1:] if added and ids[:2] == added[:1] * 2 else ids for ids in encoded]


def _tokenised(
    entry: str, tokenizer: Any, config: Data
) -> Iterator[tuple[str, dict[str, Any], list[int]]]:
    """The tokenizer gets many rows at once, which it spreads over the cores."""
    rows = (row for path in data_files(entry) for row in read_rows(path))
    while chunk := list(islice(rows, _TOKENISED_AT_ONCE)):
        texts: dict[bool, list[str]] = {False: [], True: []}
        plain = []
        for origin, row in chunk:
            with _at(origin):
                _refuse_unsupported(row)
                text, is_plain = _text(row, tokenizer, config)
            texts[is_plain].append(text)
            plain.append(is_plain)
        tokens = {x: iter(_encoded(group, x, tokenizer)) for x, group in texts.items() if group}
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
        truth = _ground_truth(row)
        ids = array("i", _truncate(tokens, config))
        return Prompt(ids, source, truth, _extra_info(row), origin)


def read_prompts(files: Sequence[str], tokenizer: Any, config: Data) -> list[Prompt]:
    """The usable rows of all files, in order."""
    prompts = []
    for file in files:
        found = [_prompt(*x, config) for x in _tokenised(file, tokenizer, config)]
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


def check_fit(prompts: Sequence[Prompt], tokenizer: Any, source: Source) -> None:
    """Refuse a prompt that the model cannot read or answer."""
    model, context = source.text, source.context_length
    for prompt in prompts:
        if (token := int(np.asarray(prompt.ids).max())) >= model.vocab_size:
            raise InputError(
                f"{prompt.origin}: the prompt has the token "
                f"{tokenizer.convert_ids_to_tokens(token)!r} ({token}), but the model has "
                f"embeddings for only {model.vocab_size} tokens."
            )
        if len(prompt.ids) >= context:
            raise InputError(
                f"{prompt.origin}: the prompt has {len(prompt.ids)} tokens, which leaves no room "
                f"for a response under the model's max_position_embeddings="
                f"{context}. Set data.max_prompt_length below that, with "
                "data.filter_overlong_prompts or data.truncation."
            )


def at_most(limit: int, prompts: list[Prompt], config: Data, seed: int) -> list[Prompt]:
    """A random choice if the data is shuffled, or else the first. Below 1 there is no limit."""
    if not 0 < limit < len(prompts):
        return prompts
    return random.Random(seed).sample(prompts, limit) if config.shuffle else prompts[:limit]
