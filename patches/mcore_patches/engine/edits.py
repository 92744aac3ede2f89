"""Attribute changes that can be taken back exactly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import repeat
from operator import is_
from types import ModuleType
from typing import Any

_ABSENT = object()


@dataclass(frozen=True)
class _Change:
    owner: Any
    name: str
    old: Any
    new: Any
    aliased: bool
    is_wrapper: bool
    """Made for this change, so any copy of it stands for `old`."""


def _subclasses(cls: type) -> Iterator[type]:
    child: type
    for child in type.__subclasses__(cls):
        yield child
        yield from _subclasses(child)


def _rebind_aliases(owner: Any, old: Any, new: Any) -> None:
    """Follow copies of a name: from-imports of a function, `f = Base.f` in a subclass."""
    holders: list[Any]
    if isinstance(owner, type):
        holders = list(_subclasses(owner))
    else:
        holders = [m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType)]
    for holder in holders:
        # Plain attribute access would make lazy modules load.
        base = type if isinstance(holder, type) else object
        names = base.__getattribute__(holder, "__dict__")
        if any(map(is_, names.values(), repeat(old))):  # Thousands of modules have no copy.
            for name in [name for name, value in list(names.items()) if value is old]:
                setattr(holder, name, new)


class Edits:
    """The ledger of one patch."""

    def __init__(self) -> None:
        self._changes: list[_Change] = []
        self.on_undo = ExitStack()
        """For state that is not an attribute."""
        self.reloaded = False
        """The module has run again since, and rebound its own names."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Bind or add one name on a module or class. Copies of it elsewhere stay as they are."""
        self._change(owner, name, value, aliased=False, is_wrapper=False)

    def wrap(
        self, owner: Any, name: str, around: Callable[..., Any], *, only_here: bool = False
    ) -> None:
        """Make calls of a function or method go to `around(original, *args, **kwargs)`.

        An inherited method is wrapped in the class that defines it, and static and class methods
        keep their kind. Every copy of the name follows, unless `only_here`.
        """
        if isinstance(owner, type):
            owner = next((cls for cls in owner.__mro__ if name in vars(cls)), owner)
        if name not in vars(owner):
            raise AttributeError(f"{owner.__name__} has no {name}")
        raw = vars(owner)[name]
        has_kind = isinstance(raw, (staticmethod, classmethod))
        original = raw.__func__ if has_kind else raw

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        new = type(raw)(wrapper) if has_kind else wrapper
        self._change(owner, name, new, aliased=not only_here, is_wrapper=True)

    def _change(self, owner: Any, name: str, new: Any, *, aliased: bool, is_wrapper: bool) -> None:
        old = vars(owner).get(name, _ABSENT)
        setattr(owner, name, new)
        self._changes.append(_Change(owner, name, old, new, aliased, is_wrapper))
        if aliased:
            _rebind_aliases(owner, old, new)

    def bypassing_subclasses(self) -> list[str]:
        """Overrides of a wrapped method that never call it, and so escape the patch."""
        return [
            f"{child.__module__}.{child.__qualname__}.{change.name}"
            for change in self._changes
            if change.aliased and isinstance(change.owner, type)
            for child in _subclasses(change.owner)
            if (override := vars(child).get(change.name, change.new)) is not change.new
            and hasattr(body := getattr(override, "__func__", override), "__code__")
            and not hasattr(body, "__wrapped__")
            and change.name not in body.__code__.co_names
        ]

    def revert(self) -> None:
        """Take the changes back, newest first. Stops at one that other code has replaced."""
        while self._changes:
            change = self._changes[-1]
            current = vars(change.owner).get(change.name, _ABSENT)
            if current is change.new and change.old is _ABSENT:
                delattr(change.owner, change.name)
            elif current is change.new:
                setattr(change.owner, change.name, change.old)
            elif current is not change.old and not self.reloaded:
                raise RuntimeError(
                    f"{change.owner.__name__}.{change.name} was replaced by other code after it "
                    "was patched. Undo that change first."
                )
            if change.is_wrapper:
                _rebind_aliases(change.owner, change.new, change.old)
            self._changes.pop()
        self.on_undo.close()
