"""Reads YAML with OmegaConf's loader, within limits on size and depth."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from ..errors import InputError
from .keys import MAX_DEPTH, Spelled, inside

MAX_NODES = 20_000
_TAG = "tag:yaml.org,2002:"


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            value = super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError):
            raise _problem(node, "a value does not fit its type; put text in quotes") from None
        if not isinstance(value, str | int | float | list | dict | None):
            raise _problem(node, f"a config cannot hold a {type(value).__name__} object")
        return Spelled(value, node.value) if isinstance(value, int | float) else value

    def merge(self, key: str, node: yaml.Node, depth: int, visited: Iterator[int]) -> None:
        """Apply each `<<`, innermost first: the loader takes chained ones for repeated keys."""
        if next(visited) > MAX_NODES:
            raise _problem(node, f"there are over {MAX_NODES} values, counting each alias in full")
        if depth > MAX_DEPTH:
            raise _problem(node, f"{key} is nested more than {MAX_DEPTH} deep")
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                self.merge(key, item, depth + 1, visited)
        elif isinstance(node, yaml.MappingNode):
            _check_names(node)
            for name, inner in node.value:
                self.merge(inside(key, name.value), inner, depth + 1, visited)
            self.flatten_mapping(node)
            node.value = list({(x.tag, x.value): (x, inner) for x, inner in node.value}.values())


def _problem(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _check_names(node: yaml.MappingNode) -> None:
    seen = set()
    for name, inner in node.value:
        if not isinstance(name, yaml.ScalarNode):
            raise _problem(name, "a key must be a name")
        if ":" in name.value and not name.style and (inner.tag, inner.value) == (f"{_TAG}null", ""):
            raise _problem(name, f"{name.value.partition(':')[0]}: needs a space after the colon")
        if (name.tag, name.value) in seen and name.tag != f"{_TAG}merge":
            raise _problem(name, f"{name.value} is repeated")
        seen.add((name.tag, name.value))


def _lines(key: str, node: yaml.Node) -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode):
        for name, inner in node.value:
            yield inside(key, name.value), name.start_mark.line + 1
            yield from _lines(inside(key, name.value), inner)


def read_yaml(text: str | bytes, origin: str, key: str = "") -> tuple[Any, dict[str, int]]:
    """The value of `key`, and the line of each key in it. No message quotes a value."""
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None, {}
        loader.merge(key, root, key.count(".") + 1 if key else 0, count())
        return loader.construct_document(root), dict(_lines(key, root))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and not key else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        # A password that starts with *, & or ! passes for one of these.
        problem = re.sub(r"""(alias|anchor|tag|handle) ['"].*['"]""", r"\1", problem)
        raise InputError(f"{origin}{line}: {problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: it is not UTF-8 text: {error}") from None
    except RecursionError:
        raise InputError(f"{origin}: it is nested more than {MAX_DEPTH} deep.") from None
