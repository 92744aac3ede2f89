"""The rewards for a job without a function of its own. Answers are found where verl looks."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

_TAIL = 300  # A final answer counts only within this many characters of the end.
_MATH = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
_DAPO = ("math", "math_dapo", "math_dapo_reasoning")
SOURCES = ("openai/gsm8k", *_MATH, *_DAPO, "aime*")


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


def _equivalent(answer: str | None, truth: str) -> bool:
    if answer is None or answer == truth:
        return answer == truth
    from math_verify import LatexExtractionConfig, parse, verify

    return verify(*(parse(f"\\boxed{{{x}}}", [LatexExtractionConfig()]) for x in (truth, answer)))


def _gsm8k(response: str, truth: str) -> float:
    numbers = re.findall(r"#### (-?[0-9.,]+)", response[-_TAIL:])
    return float(bool(numbers) and numbers[-1].replace(",", "") == truth.replace(",", ""))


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
    return rule(solution_str, str(ground_truth))
