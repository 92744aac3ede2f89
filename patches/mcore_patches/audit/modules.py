"""Reads one library module with griffe, and adds what griffe's model leaves out.

That model has one definition a name. Here a name keeps every one that it may have at run time.
"""

from __future__ import annotations

import ast
import tokenize
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import griffe

from .syntax import dotted, in_scope, is_none, last_name, string

Definition = griffe.Class | griffe.Function | griffe.Alias | str | None
"""A string is another name of the same scope, as in `mpu = parallel_state`. None is any value."""


@dataclass(eq=False)
class Module:
    path: str
    names: dict[str, list[Definition]] = field(default_factory=lambda: defaultdict(list))
    """By full path, for the module and its classes."""
    fields: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The annotated names of each class."""
    assigned: set[str] = field(default_factory=set)
    """Attributes that some code here sets on something other than `self`."""
    stars: list[str] = field(default_factory=list)
    forwards: list[str] = field(default_factory=list)
    """The modules that answer for names which this one does not have."""
    replaced_by: str = ""
    """The name here of the module that takes this one's place in `sys.modules`."""
    open: bool = False
    """It may have any name."""


def read(path: str, file: Path) -> Module:
    module, parent = Module(path), None
    *packages, name = path.split(".")
    for package in packages:  # Relative imports are resolved through the parents.
        parent = griffe.Module(package, filepath=Path(package, "__init__.py"), parent=parent)
    with tokenize.open(file) as source, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        extensions = griffe.Extensions(_Recorder(module))
        griffe.visit(name, file, source.read(), parent=parent, extensions=extensions)
    return module


def _served_names(function: ast.FunctionDef) -> list[str] | None:
    """The names that a module's `__getattr__` answers, if it tests for each and then raises."""
    *branches, last = function.body[bool(ast.get_docstring(function)) :] or [ast.Pass()]
    names = []
    for branch in branches:
        match branch:
            case ast.If(test=ast.Compare(ast.Name(), [ast.Eq()], [name]), orelse=[]):
                names.append(string(name))
            case _:
                return None
    return names if isinstance(last, ast.Raise) and all(names) else None


class _Recorder(griffe.Extension):
    def __init__(self, module: Module) -> None:
        self._module = module

    def on_module_node(self, *, node: Any, **kwargs: Any) -> None:
        module = self._module
        for statement in node.body:
            if isinstance(statement, ast.If) and last_name(statement.test) == "TYPE_CHECKING":
                statement.body = [ast.copy_location(ast.Pass(), statement)]
        self._record_assignments(module.path, node.body)
        for part in ast.walk(node):
            match part:
                case ast.Global(names):
                    for name in names:
                        module.names[f"{module.path}.{name}"].append(None)
                case ast.Attribute(owner, name, ast.Store()) if dotted(owner) != "self":
                    module.assigned.add(name)
                case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
                    module.assigned.add(name)
                case (
                    ast.Subscript(ast.Call(ast.Name("globals")), _, ast.Store())
                    | ast.Attribute(ast.Call(ast.Name("globals")), "update" | "setdefault")
                    | ast.Subscript(ast.Attribute(_, "modules"), ast.Name("__name__"), ast.Load())
                ):
                    module.open = True
        for part in in_scope(node.body):
            self._record_forwarding(part)

    def _record_forwarding(self, node: ast.AST) -> None:
        module = self._module
        match node:
            case ast.Assign([ast.Subscript(ast.Attribute(_, "modules"), ast.Name("__name__"))]):
                module.replaced_by = dotted(node.value)
                module.open |= not module.replaced_by
            case ast.FunctionDef("__getattr__"):
                served = _served_names(node)
                module.open |= served is None
                for name in served or []:
                    module.names[f"{module.path}.{name}"].append(None)
            case ast.Assign(_, ast.Call(ast.Name("deprecated_module"), [_, *targets], [])):
                module.forwards += map(string, targets)
            case ast.Name("__getattr__", ast.Store()) | ast.alias("__getattr__"):
                module.open |= not module.forwards

    def _record_assignments(self, scope: str, body: list[ast.stmt]) -> None:
        """griffe drops those in an `else`, a loop or a tuple."""
        values: dict[ast.AST, ast.expr] = {}
        for node in in_scope(body):
            match node:
                case ast.Assign(targets, value):
                    values |= dict.fromkeys(targets, value)
                case ast.AnnAssign(ast.Name(name)):
                    self._module.fields[scope].add(name)
                case ast.Name(name, ast.Store()):
                    definitions = self._module.names[f"{scope}.{name}"]
                    if not is_none(values.get(node)):  # That stands in for an absent library.
                        definitions.append(dotted(values.get(node, ast.Pass())) or None)

    def on_class_instance(self, *, node: Any, cls: griffe.Class, **kwargs: Any) -> None:
        self._record_assignments(cls.path, node.body)

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if isinstance(obj, (griffe.Class, griffe.Function)):
            self._module.names[obj.path].append(obj)
        elif obj.is_type_alias or "property" in obj.labels:
            self._module.names[obj.path].append(None)

    def on_alias_instance(self, *, alias: griffe.Alias, **kwargs: Any) -> None:
        if alias.wildcard:
            self._module.stars.append(alias.wildcard)
        else:
            self._module.names[alias.path].append(alias)
