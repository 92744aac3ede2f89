"""Prompts, responses and scores as text, for people to read."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .data import Prompt
from .rewards.process import Result

Generation = dict[str, Any]
SHOWN = ("input", "output", "score")


def texts_of(responses: Sequence[Sequence[int]], tokenizer: Any) -> list[str]:
    """Without special tokens. `tokenizer.decode` takes one at a time, its backend every core."""
    from transformers import PreTrainedTokenizerFast as Plain

    own_rules = any(getattr(type(tokenizer), x) != getattr(Plain, x) for x in ("decode", "_decode"))
    if own_rules or tokenizer.clean_up_tokenization_spaces:
        # Of a list, the tokenizer would first check each item in Python.
        return [tokenizer.decode(np.array(x), skip_special_tokens=True) for x in responses]
    tokens = [list(x) for x in responses]
    return tokenizer.backend_tokenizer.decode_batch(tokens, skip_special_tokens=True)


def describe(prompt: Prompt, response: str, result: Result, tokenizer: Any) -> Generation:
    """Under verl's names. `score` is the reward, after any over-long penalty."""
    text = tokenizer.decode(prompt.tokens, skip_special_tokens=True)
    own = {"input": text, "output": response, "gts": prompt.ground_truth, "score": result["reward"]}
    return own | {name: value for name, value in result.items() if name not in own}


def json_line(row: Mapping[str, Any]) -> str:
    """Strict JSON has no NaN or infinity, so they become null."""
    strict = {
        name: None if isinstance(x, float) and not math.isfinite(x) else x
        for name, x in row.items()
    }
    return json.dumps(strict, ensure_ascii=False, default=str) + "\n"


def write(folder: Path, step: int, generations: Sequence[Generation]) -> None:
    with (folder / f"{step}.jsonl").open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json_line(row | {"step": step}) for row in generations)


def choose(generations: Sequence[Generation], count: int) -> list[list[Any]]:
    """The `SHOWN` columns of a few: the same prompts at every validation, to follow them."""
    chosen = random.Random(0).sample(generations, min(count, len(generations)))
    return [[row[column] for column in SHOWN] for row in chosen]
