"""Questions that tell releases apart more reliably than their version strings."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from types import ModuleType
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


def defined_in(function: Callable[..., Any], module: ModuleType) -> bool:
    """Whether this is the module's own function, and not one that other code has put there."""
    return getattr(function, "__globals__", None) is vars(module)


def expects_none(function: Callable[..., Any], parameter: str) -> bool:
    """Whether the first thing that a function does with a parameter is to compare it with None."""
    steps = [
        x for x in dis.get_instructions(inspect.unwrap(function)) if x.opname != "EXTENDED_ARG"
    ]
    for step, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and parameter in names:
            return second.opname.endswith("_NONE") or third.opname == "IS_OP"
    return False
