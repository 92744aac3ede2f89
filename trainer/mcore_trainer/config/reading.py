"""Reads a YAML file and `key=value` overrides into a checked config."""

from __future__ import annotations

import logging
import re
import reprlib
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

import yaml
from pydantic import ValidationError

from ..errors import InputError
from .foreign import current_name, has_no_effect, missing_feature
from .schema import Config, Section

logger = logging.getLogger(__name__)

_MAX_DEPTH = 16
_SHORT = reprlib.Repr()
_SHORT.maxstring = 200
_BOOL_OR_NUMBER = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", re.IGNORECASE)


def _schema(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        kind: Any = field.annotation
        if get_origin(kind) is None and issubclass(kind, Section):
            yield from _schema(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


_TYPES = dict(_schema(Config))
_FREE_FORM = tuple(f"{key}." for key, kind in _TYPES.items() if get_origin(kind) is dict)


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML readers silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for text.
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from error


def _inside(key: str, name: Any) -> str:
    return current_name(f"{key}.{name}".lstrip("."))


def _check_depth(key: str, value: Any, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(f"{key} is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, dict):
        for name, inner in value.items():
            _check_depth(_inside(key, name), inner, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            _check_depth(key, inner, depth + 1)


def flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not key.startswith(_FREE_FORM):
        for name, inner in value.items():
            yield from flatten(_inside(key, name), inner)
    else:
        yield key, value


def _lines(key: str, node: yaml.Node | None) -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode):
        for name, inner in node.value:
            yield _inside(key, name.value), name.start_mark.line + 1
            yield from _lines(_inside(key, name.value), inner)


def _from_file(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings, and for each key the place that a message about it starts with."""
    try:
        tree = _parse(text := path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise InputError(f"Cannot read the config file: {error}") from error
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold a mapping of config keys.")
    try:
        _check_depth("", tree, 0)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    lines = _lines("", yaml.compose(text, _Loader))
    return dict(flatten("", tree)), {key: f"{path}, line {line}: " for key, line in lines}


def _from_override(override: str) -> Iterator[tuple[str, Any]]:
    key, equals, text = override.partition("=")
    key = current_name(key.lstrip("+"))
    if not equals or not key:
        raise InputError(f"Expected key=value, not {override!r}.")
    # The schema converts plain text itself, so a name such as 007 or a path with # stays as typed.
    structured = text == "null" or text.startswith(("[", "{", "'", '"'))
    parsed = structured or (key.startswith(_FREE_FORM) and _BOOL_OR_NUMBER.fullmatch(text))
    value = _parse(text, f"The value of {key}") if parsed else text
    _check_depth(key, value, key.count(".") + 1)
    return flatten(key, value)


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    # Required sections start empty, so that an error names the missing key itself.
    tree: dict[str, Any] = {"data": {}, "actor_rollout_ref": {"model": {}}}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            if not isinstance(branch := branch.setdefault(section, {}), dict):
                raise InputError(f"{key} is set, but {section} is not a mapping.")
        branch[name] = value
    return tree


def _known_only(flat: dict[str, Any], places: dict[str, str]) -> dict[str, Any]:
    known, idle = {}, []
    for key, value in flat.items():
        place = places.get(key, "")
        if key in _TYPES and "${" in str(value):
            raise InputError(f"{place}{key}: interpolation is not supported; write out {value!r}.")
        if key in _TYPES or key.startswith(_FREE_FORM):
            known[key] = value
        elif feature := missing_feature(key, value):
            raise InputError(f"{place}{key}={value}: {feature} are not supported.")
        elif has_no_effect(key):
            idle.append(key)
        elif value is not None or not any(other.startswith(f"{key}.") for other in _TYPES):
            hint = "".join(f" The nearest is {x}." for x in get_close_matches(key, _TYPES, n=1))
            raise InputError(f"{place}The config key {key} is unknown or not supported.{hint}")
    if idle:
        logger.warning("These keys have no effect here: %s", ", ".join(idle))
    return known


def read_config(path: str | Path | None, overrides: Sequence[str] = ()) -> Config:
    """Later settings win. Raises `InputError` that names each bad key."""
    flat, places = _from_file(Path(path)) if path else ({}, {})
    for override in overrides:
        for key, value in _from_override(override):
            flat[key], places[key] = value, ""
    try:
        return Config.model_validate(_nest(_known_only(flat, places)))
    except ValidationError as error:
        raise InputError("\n".join(_describe(x, places) for x in error.errors())) from error


def _describe(problem: Any, places: dict[str, str]) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    given = (
        "" if isinstance(problem["input"], dict) else f" (given: {_SHORT.repr(problem['input'])})"
    )
    place = places.get(re.sub(r"\.\d+$", "", key), "")  # An item has the place of its list.
    return f"{place}{key}: {message}{given}" if key else message
