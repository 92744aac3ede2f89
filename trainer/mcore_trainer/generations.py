"""Prompts, responses and scores as text, for people to read."""

from __future__ import annotations

import json
import math
import random
import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from .data import Prompt
from .rewards.process import Result

Generation = dict[str, Any]
_DECODED_AT_ONCE = 1024  # As Python's integers, a whole batch of long responses takes many GiB.
SHOWN = ("input", "output", "score")


def texts_of(
    responses: Sequence[Sequence[int]], tokenizer: Any, skip_special_tokens: bool = True
) -> list[str]:
    """`tokenizer.decode` takes one at a time, its backend every core."""
    from transformers import PreTrainedTokenizerFast as Plain

    options = {"skip_special_tokens": skip_special_tokens}
    if not isinstance(tokenizer, Plain):
        # A padded embedding has more rows than the vocabulary. Only the backend skips those.
        size, added = tokenizer.vocab_size, tokenizer.added_tokens_decoder
        responses = [[x for x in tokens if x < size or x in added] for tokens in responses]
    own_rules = any(getattr(type(tokenizer), x) != getattr(Plain, x) for x in ("decode", "_decode"))
    if own_rules or tokenizer.clean_up_tokenization_spaces:
        # Of a list, the tokenizer would first check each item in Python.
        return [tokenizer.decode(np.array(x, dtype=np.int64), **options) for x in responses]
    texts = []
    for start in range(0, len(responses), _DECODED_AT_ONCE):
        tokens = [list(x) for x in responses[start : start + _DECODED_AT_ONCE]]
        texts += tokenizer.backend_tokenizer.decode_batch(tokens, **options)
    return texts


def describe(
    prompt: Prompt, response: str, result: Result, tokenizer: Any, redact: Callable[[str], str]
) -> Generation:
    """Under verl's names. `score` is the reward, after any over-long penalty."""
    text = tokenizer.decode(prompt.tokens, skip_special_tokens=True)
    own = {"input": text, "output": response, "gts": prompt.ground_truth, "score": result["reward"]}
    others = {name: x for name, x in result.items() if name not in own}
    return own | {name: redact(x) if isinstance(x, str) else x for name, x in others.items()}


def json_line(row: Mapping[str, Any]) -> bytes:
    """Strict JSON has no NaN or infinity, so they become null. A lone surrogate is escaped."""
    strict = {
        name: None if isinstance(x, float) and not math.isfinite(x) else x
        for name, x in row.items()
    }
    line = json.dumps(strict, ensure_ascii=False, default=str) + "\n"
    return line.encode(errors="backslashreplace")


def write(path: Path, step: int, generations: Sequence[Generation]) -> None:
    """The file appears whole. One that was there is kept as `<stem>.earlier_<n>.jsonl`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.stem}-{secrets.token_hex(4)}")
    try:
        with unfinished.open("wb") as file:
            file.writelines(json_line(row | {"step": step}) for row in generations)
        if path.exists():
            names = (path.with_stem(f"{path.stem}.earlier_{n}") for n in count(1))
            path.rename(next(x for x in names if not x.exists()))
        unfinished.rename(path)
    finally:
        unfinished.unlink(missing_ok=True)


def choose(generations: Sequence[Generation], most: int) -> list[list[Any]]:
    """The `SHOWN` columns of a few: the same prompts at every validation, to follow them."""
    chosen = random.Random(0).sample(generations, min(most, len(generations)))
    return [[row[column] for column in SHOWN] for row in chosen]
