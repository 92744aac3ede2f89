"""Calls back when a watched module has been executed."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Protocol


class Watcher(Protocol):
    def watches(self, module_name: str) -> bool: ...

    def loaded(self, module_name: str) -> None: ...


class ImportHook:
    """An entry of `sys.meta_path`. The other finders still find and load everything."""

    def __init__(self, watcher: Watcher) -> None:
        self.mcore_patches_watcher = watcher
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another library's hook may ask all finders again, as this one does.
        if name in self._searching or not self.mcore_patches_watcher.watches(name):
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self.mcore_patches_watcher)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, watcher: Watcher) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.loaded(self._spec.name)
