"""Looks names up in a release as Python would, reading each module when it is first needed.

A look-up gives all that a name may be. An empty list means that it is surely absent, and `None`
in the list stands for something that cannot be known from the source.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterable
from importlib import import_module, util
from pathlib import Path
from types import ModuleType

import griffe

from .modules import Definition, Module, read
from .syntax import UNREADABLE

Thing = Module | griffe.Class | griffe.Function | type | None

_STANDARD_BASES = "abc", "enum", "typing"
_MODULE_ATTRIBUTES = {
    *dir(ModuleType("")),
    *("__annotations__", "__builtins__", "__cached__", "__dict__", "__file__", "__path__"),
}
# Decorators that add no keyword, and at most a mark of their own name. Any other may add anything.
_TRANSPARENT = {
    *("abstractmethod", "cache", "classmethod", "contextmanager", "dataclass", "final"),
    *("lru_cache", "override", "staticmethod", "unique", "inference_mode", "no_grad"),
    *("deprecated", "experimental_api", "experimental_fn", "internal_api", "jit_fuser"),
}


def decorators(thing: griffe.Class | griffe.Function) -> set[str]:
    return {x.callable_path.rpartition(".")[2] for x in thing.decorators}


class Api:
    def __init__(self, folder: Path) -> None:
        self.unreadable: dict[Path, Exception] = {}
        self._folders = {"megatron": folder}
        # Most of mcore's classes inherit from torch's. Its source is read in the same way.
        if (torch := util.find_spec("torch")) and torch.origin:
            self._folders["torch"] = Path(torch.origin).parents[1]
        self._modules: dict[str, Module | None] = {}
        self._searching: set[tuple[str, str]] = set()

    def module(self, path: str) -> Module | None:
        """What `import path` finds."""
        if path not in self._modules:
            self._modules[path] = module = self._read(path)
            if module and module.replaced_by:
                found = self._local(module, module.replaced_by)
                if len(found) == 1 and isinstance(found[0], Module):
                    self._modules[path] = found[0]
                else:
                    module.open = True
        return self._modules[path]

    def _read(self, path: str) -> Module | None:
        parts = path.split(".")
        if parts[0] not in self._folders:
            return Module(path, open=True)
        place = self._folders[parts[0]].joinpath(*parts)
        for file in place / "__init__.py", place.parent / f"{parts[-1]}.py":
            if file.is_file():
                try:
                    return read(path, file)
                except UNREADABLE as error:
                    if parts[0] == "megatron":
                        self.unreadable[file] = error
                    return Module(path, open=True)
        # An extension module, built or not.
        if any(x.suffix == ".so" for x in place.parent.glob(f"{parts[-1]}.*")) or (
            path.endswith("_cpp") and place.with_name(f"{parts[-1][:-4]}.cpp").is_file()
        ):
            return Module(path, open=True)
        # Git leaves the folder of a removed package behind, for the byte code in it.
        return Module(path) if any(place.rglob("*.py")) else None

    def find(self, path: str) -> list[Thing]:
        """What a full dotted name is, once the modules in it are imported."""
        root, *names = path.split(".")
        if root in _STANDARD_BASES or (not names and hasattr(builtins, root)):
            home = import_module(root) if names else sys.modules["builtins"]
            found = getattr(home, names[0] if names else root, None)
            return [found if isinstance(found, type) and len(names) < 2 else None]
        return self._follow([self.module(root)], names)

    def _follow(self, things: list[Thing], names: Iterable[str]) -> list[Thing]:
        for name in names:
            things = list(dict.fromkeys(x for owner in things for x in self.member(owner, name)))
        return things

    def member(self, owner: Thing, name: str) -> list[Thing]:
        if isinstance(owner, type):
            return [None] * hasattr(owner, name)
        if not isinstance(owner, (Module, griffe.Class)):
            return [None]
        # Packages and their modules import from each other.
        if (owner.path, name) in self._searching:
            return self._submodule(owner, name) if isinstance(owner, Module) else []
        self._searching.add((owner.path, name))
        try:
            if isinstance(owner, Module):
                return self._module_member(owner, name)
            return self._class_member(owner, name)
        finally:
            self._searching.remove((owner.path, name))

    def _submodule(self, package: Module, name: str) -> list[Thing]:
        return [module] if (module := self.module(f"{package.path}.{name}")) else []

    def _module_member(self, module: Module, name: str) -> list[Thing]:
        found = self.own(module, name) + self._submodule(module, name)
        for star in module.stars:
            if not found or name[0] != "_":
                source = self.module(star)
                starred = self.member(source, name)
                found += [x for x in starred if x is not None or not found]
        for target in module.forwards:
            found = found or self.member(self.module(target), name)
        return found or [None] * (module.open or name in _MODULE_ATTRIBUTES)

    def _class_member(self, cls: griffe.Class, name: str) -> list[Thing]:
        if name in self.home(cls).assigned:
            return [None]
        if own := self.own(cls, name):
            return own
        hidden = "metaclass" in cls.keywords or self.own(cls, "__slots__")
        if hidden or name.lstrip("_") in decorators(cls):
            return [None]
        if "__" in name and "dataclass" in decorators(cls):
            return [None]
        return self._follow(self.bases(cls), [name]) or [None] * ("__" in name or name == "mro")

    def home(self, cls: griffe.Class) -> Module:
        return self.module(cls.module.path) or Module("", open=True)

    def own(self, owner: Module | griffe.Class, name: str) -> list[Thing]:
        """What the owner's own body binds the name to."""
        module = owner if isinstance(owner, Module) else self.home(owner)
        definitions = module.names.get(f"{owner.path}.{name}")
        if definitions is None:
            return []
        return [x for each in definitions for x in self._resolve(owner, each)] or [None]

    def _resolve(self, owner: Module | griffe.Class, definition: Definition) -> list[Thing]:
        if isinstance(definition, griffe.Alias):
            parent, _, name = definition.target_path.rpartition(".")
            if not parent or parent in _STANDARD_BASES:
                return self.find(definition.target_path)
            return self.member(self.module(parent), name) or [None]
        if isinstance(definition, str):
            return self._local(owner, definition) if isinstance(owner, Module) else [None]
        return [definition if definition and decorators(definition) <= _TRANSPARENT else None]

    def _local(self, module: Module, name: str) -> list[Thing]:
        """What a dotted name means to the module's own code."""
        found = self._follow([module], name.split("."))
        return found or (self.find(name) if hasattr(builtins, name) else [None])

    def bases(self, cls: griffe.Class) -> list[Thing]:
        found: list[Thing] = []
        for base in cls.bases:
            name = str(base).partition("[")[0]
            plain = all(map(str.isidentifier, name.split("."))) and name != cls.name
            if not plain or cls.parent is not cls.module:
                found.append(None)
            elif (full := getattr(base, "canonical_path", "")).startswith(_STANDARD_BASES):
                found += self.find(full)
            else:
                found += self._local(self.home(cls), name)
        return found

    def canonical(self, path: str) -> str:
        """One spelling for a name, present or not, whichever re-export it was reached through."""
        owner, _, name = path.rpartition(".")
        if not owner:
            return path
        match self.find(owner):
            case [Module() | griffe.Class() | griffe.Function() as only]:
                return f"{only.path}.{name}"
        return f"{self.canonical(owner)}.{name}"
