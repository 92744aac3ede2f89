"""Keeps the code that a failed fix was meant for from running."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from .edits import Edits
from .patch import Patch


def guarded_place(patch: Patch) -> tuple[str, str]:
    """The module, and the name in it, that a failure blocks. No name stands for all of it."""
    module_name, _, name = (patch.layer or "").rpartition(":")
    try:
        moved = module_name and not find_spec(module_name)
    except ImportError:
        moved = True
    return (patch.target, "") if moved else (module_name or patch.target, name)


def block(module: ModuleType, name: str, edits: Edits, message: str, cause: Exception) -> None:
    """Make a class or function raise. If the module has no such name, all of its code raises."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(message) from cause

    places = [(module, name)] if callable(vars(module).get(name)) else _own_code(module)
    if not places:
        refuse()  # Only the import itself is left to stop.
    for owner, key in places:
        if isinstance(found := vars(owner)[key], type):
            _block_class(found, edits, refuse)
        else:
            edits.wrap(owner, key, refuse)


def _own_code(module: ModuleType) -> list[tuple[ModuleType, str]]:
    """The functions and classes that a module defines, or a package and its loaded modules."""
    below = f"{module.__name__}."
    owners = [module, *(x for name, x in list(sys.modules.items()) if x and name.startswith(below))]
    return [
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if _is_code(value) and value.__module__ == owner.__name__
    ]


def _is_code(value: Any) -> bool:
    """Records stay usable: mcore fills in the specs of all layers as it is imported."""
    if isinstance(value, type):
        return not (is_dataclass(value) or issubclass(value, (Enum, BaseException, tuple)))
    return inspect.isfunction(value)


def _block_class(cls: type, edits: Edits, refuse: Callable[..., NoReturn]) -> None:
    """Its methods raise too, as they can be reached without its constructor."""
    for name, value in list(vars(cls).items()):
        is_method = inspect.isfunction(value) or isinstance(value, (staticmethod, classmethod))
        if is_method and (name in ("__init__", "__call__") or not name.startswith("__")):
            edits.wrap(cls, name, refuse)
    if "__init__" not in vars(cls):
        edits.set(cls, "__init__", refuse)
