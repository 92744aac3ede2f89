"""The schema's keys in their dotted form, and what kind of value each takes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from .foreign import current_name
from .schema import Config, Section

MAX_DEPTH = 16


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        kind: Any = field.annotation
        if get_origin(kind) is None and issubclass(kind, Section):
            yield from _fields(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _mentions(kind: Any, wanted: type) -> bool:
    return wanted in (kind, get_origin(kind)) or any(_mentions(x, wanted) for x in get_args(kind))


FIELDS = dict(_fields(Config))
TYPES = {key: field.annotation for key, field in FIELDS.items()}
FREE_FORM = tuple(f"{key}." for key, kind in TYPES.items() if get_origin(kind) is dict)
"""The prefixes of the keys whose names the user chooses."""


class Spelled(NamedTuple):
    """A value that a parser took for something other than text, beside the text as typed."""

    value: Any
    text: str


def inside(key: str, name: Any) -> str:
    name = name.text if isinstance(name, Spelled) else name
    return current_name(f"{key}.{name}".lstrip("."))


def is_free_form(key: str) -> bool:
    return f"{key}.".startswith(FREE_FORM)


def is_section(key: str) -> bool:
    return any(other.startswith(f"{key}.") for other in TYPES)


def is_public(key: str) -> bool:
    """Whether a message may quote the key's value. Any key of the user's own may hold a secret."""
    return key in TYPES and not is_free_form(key)


def takes_text(key: str) -> bool:
    """Whether the key takes a text, or a list of texts."""
    key = re.sub(r"\.\d+$", "", key)  # An override may name one item of a list.
    return is_public(key) and _mentions(TYPES[key], str)


def takes_one_text(key: str) -> bool:
    return takes_text(key) and not _mentions(TYPES.get(key), list)


def _chosen(value: Any, as_text: bool) -> Any:
    if isinstance(value, Spelled):
        return value.text if as_text else value.value
    if isinstance(value, dict):
        return {_chosen(name, False): _chosen(inner, as_text) for name, inner in value.items()}
    return [_chosen(inner, as_text) for inner in value] if isinstance(value, list) else value


def settings(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each key in a tree with its value, which is the text as typed where the key takes text."""
    if isinstance(value, dict) and key not in TYPES and not is_free_form(key):
        for name, inner in value.items():
            yield from settings(inside(key, name), inner)
    else:
        yield key, _chosen(value, takes_text(key))


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each single value in a tree of mappings and lists, after the names that lead to it."""
    if value and isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, name))
    else:
        yield path, value


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
