"""The form in which values are written out: it reads back the same, and holds no secret."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

WITHHELD = "???"
"""OmegaConf's mark for a value that the user still has to give."""

Path = tuple[Any, ...]
"""The names and indices that lead to a value."""

_DEFAULT = re.compile(r"(\$\{oc\.env:\w+),[^{}]*\}")
_NAMES_ONLY = re.compile(r"(\$\{oc\.decode:)?\$\{(oc\.env:)?[\w.]+(,\?\?\?)?\}(?(1)\})")


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_texts(inner, change) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_texts(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def escaped(value: Any) -> Any:
    """The value in a form in which OmegaConf finds nothing to interpolate."""
    return _with_texts(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def without_texts(value: Any) -> Any:
    return _with_texts(value, lambda _: WITHHELD)


def without_literals(interpolation: str) -> str:
    """A variable's default, or text around the interpolation, may itself be a secret."""
    text = _DEFAULT.sub(rf"\1,{WITHHELD}}}", interpolation)
    return text if _NAMES_ONLY.fullmatch(text) else WITHHELD


def with_interpolations(value: Any, path: Path, interpolations: Mapping[Path, str]) -> Any:
    """The value at `path`, with each part that one of the interpolations gave replaced by it."""
    if path in interpolations:
        return interpolations[path]
    if any(path[:length] in interpolations for length in range(len(path))):
        return WITHHELD
    if isinstance(value, dict):
        return {k: with_interpolations(x, (*path, k), interpolations) for k, x in value.items()}
    if isinstance(value, list):
        return [with_interpolations(x, (*path, i), interpolations) for i, x in enumerate(value)]
    return value
