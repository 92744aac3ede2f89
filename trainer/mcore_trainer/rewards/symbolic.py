"""Compares two answers in LaTeX by math-verify, at a precision that suits their numbers."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Context, Decimal
from functools import lru_cache
from typing import Any

import sympy  # type: ignore[import-untyped]
from math_verify import LatexExtractionConfig, parse, verify

from .limits import Limited, OverLimit

logger = logging.getLogger(__name__)

_MOST_DIGITS = 10_000
_MOST_FACTORS = 100_000
_MOST_SUMS_MULTIPLIED = 30
_SERIES = (sympy.Sum, sympy.Product)
_COSTLY = (*_SERIES, sympy.Integral, sympy.Limit)
_AS_A_DOUBLE = Context(prec=15)


def _parts(parsed: Sequence[Any]) -> Iterator[Any]:
    """Every subexpression, each after its own parts."""
    for expression in parsed:
        if isinstance(expression, sympy.MatrixBase):
            yield from _parts(expression.flat())
        elif isinstance(expression, sympy.Basic):
            yield from _parts(expression.args)
            yield expression


def _exponent(part: Any) -> float:
    """About log10 of a constant's size. It is 0 for zero, infinity and all that is no constant."""
    if isinstance(part, sympy.Expr) and part.is_number and not part.has(*_COSTLY):
        with suppress(ArithmeticError, TypeError, ValueError):  # 1/0, say, has no value.
            size = abs(part.evalf(5))
            if size.is_Float and size:
                return float(sympy.log(size)) / math.log(10)
    return 0


def _is_huge(part: Any) -> bool:
    """Whether working it out exactly would not end soon, though none of its parts is huge."""
    counts, most = [], _MOST_FACTORS
    if isinstance(part, sympy.Pow):
        counts = [part.exp]
        if part.base.is_Add and part.base.free_symbols:
            most = _MOST_SUMS_MULTIPLIED
    elif isinstance(part, _SERIES):
        counts = [bound for limit in part.limits for bound in limit[1:]]
    elif isinstance(part, (sympy.factorial, sympy.gamma)):
        counts = list(part.args)
    too_many = any(_exponent(count) > math.log10(most) for count in counts)
    return too_many or abs(_exponent(part)) > _MOST_DIGITS


def _decimal_places(parsed: Sequence[Any]) -> int:
    """The most that were written. Digits beyond a double's are noise, as in 0.30000000000000004."""
    decimals = (Decimal(str(x)) for x in _parts(parsed) if isinstance(x, sympy.Float))
    return max((-int(x.normalize(_AS_A_DOUBLE).as_tuple().exponent) for x in decimals), default=0)


def _compare(answer: str, truth: str) -> bool:
    # math-verify warns when its own time-outs are off. They go by the wall clock.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    expected, given = (
        parse(f"\\boxed{{{x}}}", [LatexExtractionConfig()], parsing_timeout=None)
        for x in (truth, answer)
    )
    huge = any(map(_is_huge, _parts(given)))
    if huge != any(map(_is_huge, _parts(expected))):
        return False
    # math-verify's tolerances are absolute, so by default all small numbers are equal.
    zeros = 0 if huge else max((int(-_exponent(x)) for x in _parts(expected + given)), default=0)
    return verify(
        expected,
        given,
        float_rounding=max(6, zeros + 4, _decimal_places(expected + given)),
        numeric_precision=max(15, zeros + 10),
        timeout_seconds=None,
    )


_limited_compare = Limited(_compare)


@lru_cache(maxsize=4096)
def same_value(answer: str, truth: str) -> bool:
    try:
        return _limited_compare(answer, truth)
    except OverLimit:
        logger.warning("Gave up comparing %.200r with %.200r, and scored it wrong.", answer, truth)
        return False
