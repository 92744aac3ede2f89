"""Reading and changing a call's arguments by name, wherever a release puts them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


class Call:
    """A call that has not been made yet. An argument that was left out reads as None."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._function = function
        self._bound = inspect.signature(function).bind(*args, **kwargs)

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments.get(name)

    def run(self, **changes: Any) -> Any:
        self._bound.arguments.update(changes)
        return self._function(*self._bound.args, **self._bound.kwargs)
