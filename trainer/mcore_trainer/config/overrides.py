"""Reads the command's `key=value` arguments with Hydra's grammar."""

from __future__ import annotations

from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException
from hydra.grammar.gen.OverrideLexer import (  # type: ignore[attr-defined]
    CommonTokenStream,
    InputStream,
    OverrideLexer,
)
from hydra.grammar.gen.OverrideParser import OverrideParser

from ..errors import InputError
from .foreign import current_name
from .keys import MAX_DEPTH, Spelled, is_section, takes_one_text
from .yaml_text import read_yaml

_FUNCTIONS = OverridesParser.create().functions


class Change(NamedTuple):
    key: str
    value: Any
    deletes: bool
    """Hydra's `~key`. A value other than None must then equal the one that is deleted."""


class _Visitor(HydraOverrideVisitor):
    """Hydra's reading, in which each number and truth value keeps its spelling."""

    def visitPrimitive(self, ctx: Any) -> Any:
        value = super().visitPrimitive(ctx)
        return Spelled(value, ctx.getText().strip()) if isinstance(value, int | float) else value

    def visitFunction(self, ctx: Any) -> Any:
        return HydraOverrideVisitor(self.functions).visitFunction(ctx)


def _parse(line: str) -> Override | None:
    lexer = OverrideLexer(InputStream(line))
    parser = OverrideParser(CommonTokenStream(lexer))
    for stage in (lexer, parser):
        stage.removeErrorListeners()
        stage.addErrorListener(HydraErrorListener())
    try:
        return _Visitor(_FUNCTIONS).visit(parser.override())
    except (HydraException, RecursionError, ValueError):
        return None


def _value(key: str, text: str) -> Any:
    """Hydra's reading comes first. What it refuses, or takes for a sweep, is text or YAML."""
    override = _parse(f"key={text}")
    if override and override.value_type is ValueType.ELEMENT:
        value = override.value()
        return text if takes_one_text(key) and isinstance(value, list | dict) else value
    if text.startswith(("'", '"')) or (text.startswith(("[", "{")) and not takes_one_text(key)):
        return read_yaml(text, f"The value of {key} cannot be read", key)[0]
    return text


def read_override(line: str, number: int) -> Change:
    head, equals, text = line.partition("=")
    override = _parse(head + equals)
    if not override or not override.key_or_group:
        # A stray word may be a secret that a space has cut off from its key.
        is_key = equals or is_section(current_name(head.lstrip("+~")).partition(".")[0])
        shown = f", not {head + equals!r}" if is_key else ""
        raise InputError(f"Expected key=value as override {number}{shown}.")
    if override.package is not None or "/" in override.key_or_group:
        raise InputError(f"{head}: Hydra's config groups are not supported.")
    key = current_name(override.key_or_group)
    if key.count(".") >= MAX_DEPTH:
        raise InputError(f"{key} is nested more than {MAX_DEPTH} deep.")
    return Change(key, _value(key, text) if equals else None, override.is_delete())
