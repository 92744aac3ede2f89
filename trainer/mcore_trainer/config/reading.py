"""Reads a YAML file and `key=value` overrides into a checked config.

Workers import this package for its schema alone, so Hydra and OmegaConf load only when needed.
"""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ..errors import InputError
from .foreign import has_no_effect, missing_feature
from .keys import FREE_FORM, dotted, inside, is_free_form, is_public, is_section, leaves, settings
from .keys import TYPES as _TYPES
from .recording import WITHHELD, without_literals
from .schema import Config

if TYPE_CHECKING:
    from .given import Given
    from .interpolation import Resolved

logger = logging.getLogger(__name__)

_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


def flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not key.startswith(FREE_FORM):
        for name, inner in value.items():
            yield from flatten(inside(key, name), inner)
    else:
        yield key, value


def _known_only(resolved: Resolved, given: Given) -> dict[str, Any]:
    known, idle = {}, []
    for key, value in settings("", resolved.tree):
        if value is None and (is_section(key) or is_free_form(key)):
            continue
        if key in _TYPES:
            known[key] = value
        elif feature := missing_feature(key, value):
            raise InputError(f"{given.place(key)}{key}: {feature} are not supported.")
        elif has_no_effect(key):
            idle.append(key)
        else:
            hint = "".join(f" The nearest is {x}." for x in get_close_matches(key, _TYPES, n=1))
            raise InputError(
                f"{given.place(key)}The config key {key} is unknown or not supported.{hint}"
            )
    if idle:
        logger.warning("These keys have no effect here: %s", ", ".join(idle))
    return known


def _check_values_exist(resolved: Resolved, given: Given) -> None:
    problems = {path: f"{reason.rstrip('.')}." for path, reason in resolved.problems.items()}
    for path, value in leaves(resolved.tree):
        if value == WITHHELD:
            problems[path] = f"{WITHHELD} stands for a value that you have to give."
    keys = {dotted(path): problem for path, problem in problems.items()}
    if lines := [f"{given.place(k)}{k}: {x}" for k, x in keys.items() if not _is_idle(k)]:
        raise InputError("\n".join(lines))


def _is_idle(key: str) -> bool:
    return key not in _TYPES and not is_free_form(key) and has_no_effect(key)


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    # Required sections start empty, so that an error names the missing key itself.
    tree: dict[str, Any] = {"data": {}, "actor_rollout_ref": {"model": {}}}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _describe(problem: Any, resolved: Resolved, given: Given) -> str:
    path, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
    starts = [path[: length + 1] for length in range(len(path))]
    if any(start in resolved.from_environment for start in starts):
        message += " (given by an environment variable)"
    elif any(is_public(dotted(x)) for x in starts) and not isinstance(problem["input"], dict):
        message += f" (given: {_SHORT.repr(problem['input'])})"
    return f"{given.place(dotted(path))}{dotted(path)}: {message}" if path else message


def read_config(path: str | Path | None, overrides: Sequence[str] = ()) -> Config:
    """Later settings win. Raises `InputError` that names each bad key."""
    from .given import Given
    from .interpolation import resolve

    given = Given(path, overrides)
    resolved = resolve(given.tree())
    _check_values_exist(resolved, given)
    try:
        config = Config.model_validate(_nest(_known_only(resolved, given)))
    except ValidationError as error:  # Its own text would quote secrets in a traceback.
        raise InputError("\n".join(_describe(x, resolved, given) for x in error.errors())) from None
    config.record_as(
        {
            place: without_literals(text)
            for place, text in resolved.from_environment.items()
            if is_free_form(key := dotted(place)) or is_section(key)
        }
    )
    return config
