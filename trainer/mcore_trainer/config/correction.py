"""Reads verl's text forms for the thresholds of rollout correction."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

_CRITERION = re.compile(r"(token|seq_sum|seq_mean|seq_max(?!_k1))_(k[123])")


class Criterion(NamedTuple):
    """Tokens are kept where the estimate, pooled at this level, lies from `low` to `high`."""

    level: str
    estimator: str
    low: float
    high: float


def bounds(text: str) -> tuple[float | None, float]:
    """From `upper` or `lower_upper`. YAML spells infinity `.inf`."""
    try:
        *lower, upper = map(float, text.replace(".inf", "inf").split("_", 1))
    except ValueError:
        lower, upper = [], math.nan
    if not all(0 < x <= upper for x in (*lower, upper)):
        raise ValueError(f"the threshold {text!r} must be positive: a number, or lower_upper")
    return (lower[0] if lower else None), upper


def criteria(names: str, thresholds: str | None) -> list[Criterion]:
    """From two lists with commas. A single threshold serves every name."""
    options = [name.strip() for name in names.split(",")]
    texts = thresholds.split(",") if thresholds else []
    if len(texts) not in (1, len(options)):
        raise ValueError("rollout_rs_threshold needs one value, or one for each of rollout_rs")
    found = []
    for option, text in zip(options, texts * len(options), strict=False):
        if not (match := _CRITERION.fullmatch(option)):
            raise ValueError(
                f"rollout_rs: {option!r} is none of {{token,seq_sum,seq_mean}}_k{{1,2,3}} and "
                "seq_max_k{2,3}"
            )
        low, high = bounds(text)
        if match[2] == "k1":  # Its bounds are ratios of probabilities.
            low, high = math.log(low or 1 / high), math.log(high)
        elif low:
            raise ValueError(f"rollout_rs_threshold: {option} takes an upper bound only")
        else:
            low = -math.inf
        if low > high:
            raise ValueError(f"rollout_rs_threshold: {text} would reject every token")
        found.append(Criterion(match[1], match[2], low, high))
    return found
