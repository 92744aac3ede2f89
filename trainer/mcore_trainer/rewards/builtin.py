"""The rewards for a job without a function of its own. Answers are found where verl looks."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import accumulate
from typing import Any

_TAIL = 300  # A final answer counts only within this many characters of the end.
_MATH = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math", "math_dapo", "math_dapo_reasoning")
SOURCES = ("openai/gsm8k", *_MATH, *_DAPO, "aime*")

_INTEGER = re.compile(r"-?[0-9]+")
_EXTRA_LENGTH, _EXTRA_DEPTH = 500, 6  # How far an answer may exceed the ground truth.
# The parser itself may work these out, so they are found in the text.
_HUGE = re.compile(
    r"""
      \d E [-+]? 0* [1-9] \d{4}                   # 1E99999
    | (binom \{ [^{}]* \} \{ | \\choose) \d{5}    # A binomial coefficient with as many factors
    | (\^ [{(]* ([3-9] | \d\d+)){3}               # Towers of powers
    | (\^ [{(]* \w+){6}
    """,
    re.VERBOSE,
)


def _last_boxed(text: str) -> str | None:
    _, found, tail = text.rpartition("\\boxed")
    if found and tail.startswith(" "):
        return tail.partition("$")[0].strip()
    if found and tail.startswith("{"):
        depth = 0
        for index, character in enumerate(tail):
            if not (depth := depth + (character == "{") - (character == "}")):
                return tail[1:index]
    return None


def _depth(text: str) -> int:
    return max(accumulate((x in "{([") - (x in "})]") for x in text), default=0)


def _looks_huge(text: str) -> bool:
    return bool(_HUGE.search(re.sub(r"[\s,]", "", text)))


def _equivalent(answer: str | None, truth: str) -> bool:
    """The text decides wherever it can, because a limit on time does not repeat exactly."""
    if answer is None or answer == truth:
        return answer == truth
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(truth):
        return Decimal(answer) == Decimal(truth)
    if (
        len(answer) > len(truth) + _EXTRA_LENGTH
        or _depth(answer) > _depth(truth) + _EXTRA_DEPTH
        or (_looks_huge(answer) and not _looks_huge(truth))
    ):
        return False
    from .symbolic import same_value

    return same_value(answer, truth)


def _gsm8k(response: str, truth: str) -> float:
    if not (numbers := re.findall(r"#### (-?[0-9.,]+)", response[-_TAIL:])):
        return 0.0
    answer, truth = (re.sub(r"[,$]", "", x) for x in (numbers[-1], truth))
    with suppress(InvalidOperation):
        if not answer.endswith("."):  # As in verl, a full stop spoils the answer.
            return float(Decimal(answer) == Decimal(truth))
    return float(answer == truth)


def _math(response: str, truth: str) -> float:
    return float(_equivalent(_last_boxed(response), truth))


def _dapo(response: str, truth: str) -> dict[str, Any]:
    if lines := re.findall(r"answer\s*:\s*(.+)", response[-_TAIL:], re.IGNORECASE):
        answer = _last_boxed(lines[-1]) or re.sub(r"\\?\$", "", lines[-1]).strip()
        answer = re.sub(r"(?<=\d) [a-z]{2,}$", "", answer)  # A unit, as in "12 points".
    else:
        answer = _last_boxed(response[-100:]) or ""
    right = _equivalent(answer or None, truth)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": answer}


def rule_for(data_source: str) -> Callable[[str, str], Any] | None:
    if data_source in _DAPO or data_source.startswith("aime"):
        return _dapo
    return {"openai/gsm8k": _gsm8k, **dict.fromkeys(_MATH, _math)}.get(data_source)


def compute_score(data_source: str, solution_str: str, ground_truth: Any, **_: Any) -> Any:
    if (rule := rule_for(data_source)) is None:
        raise LookupError(f"There is no built-in reward for {data_source!r}.")
    if isinstance(ground_truth, float):  # In LaTeX, 1e-07 is Euler's number less seven.
        ground_truth = f"{Decimal(str(ground_truth)):f}"
    return rule(solution_str, str(ground_truth).strip())
