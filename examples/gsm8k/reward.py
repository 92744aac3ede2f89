"""Scores the final number, and reports its rightness and its format apart."""

import re
from decimal import Decimal

NUMBER = re.compile(r"(?<!\d)-?\d+(?:,\d{3})*(?:\.\d+)?")


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: dict[str, object],
    unmarked_score: float = 1.0,
) -> dict[str, float]:
    """The answer is the first number after the last `####`, or else the last number.

    `acc` says whether it is right, and `format` whether it follows `####`. A wrong answer scores 0
    in any format, so the model cannot gain by format alone.
    """
    _, mark, tail = solution_str.rpartition("####")
    numbers = [Decimal(x.replace(",", "")) for x in NUMBER.findall(tail)]
    right = bool(numbers) and numbers[0 if mark else -1] == Decimal(ground_truth.replace(",", ""))
    return {
        "score": right * (1.0 if mark else unmarked_score),
        "acc": float(right),
        "format": float(bool(mark and numbers)),
    }
