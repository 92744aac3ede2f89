"""Questions that tell releases apart more reliably than their version strings."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def takes(function: Callable[..., Any], parameter: str) -> bool:
    """Whether a function or class names this parameter."""
    return parameter in inspect.signature(function).parameters


def mentions(function: Callable[..., Any], name: str) -> bool:
    """Whether a function's own body uses this global or attribute name."""
    return name in inspect.unwrap(function).__code__.co_names


def constants(function: Callable[..., Any]) -> tuple[Any, ...]:
    """The literals in a function's own body."""
    return inspect.unwrap(function).__code__.co_consts
