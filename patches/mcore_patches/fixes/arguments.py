"""Reading and changing a call's arguments by name, wherever a release puts them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


class Call:
    """A call that has not been made yet. An argument that was left out reads as None.

    The function may be another library's wrapper, which takes the arguments as `**kwargs`.
    """

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._function = function
        self._bound = inspect.signature(function).bind(*args, **kwargs)

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments.get(name, self._bound.kwargs.get(name))

    def given(self) -> list[str]:
        """The names of the arguments that are not None."""
        return [x for x in self._bound.arguments | self._bound.kwargs if self[x] is not None]

    def run(self, **changes: Any) -> Any:
        named = self._bound.signature.parameters
        self._bound.arguments.update({x: changes[x] for x in changes if x in named})
        keywords = self._bound.kwargs
        keywords.update({x: changes[x] for x in changes if x in keywords})
        return self._function(*self._bound.args, **keywords)
