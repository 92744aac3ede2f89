"""1 for the right final number, and 0 otherwise."""

import re
from decimal import Decimal

NUMBER = re.compile(r"(?<!\d)-?\d+(?:,\d{3})*(?:\.\d+)?")


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, object]
) -> float:
    """The answer is the first number after the last `####`, or else the last number."""
    _, mark, tail = solution_str.rpartition("####")
    numbers = NUMBER.findall(tail)
    if not numbers:
        return 0.0
    answer = numbers[0] if mark else numbers[-1]
    return float(Decimal(answer.replace(",", "")) == Decimal(ground_truth.replace(",", "")))
