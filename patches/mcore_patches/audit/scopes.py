"""What the names in a user's file refer to."""

from __future__ import annotations

import ast
from collections import defaultdict
from dataclasses import dataclass, replace

from .syntax import FUNCTIONS, SCOPES, in_scope, is_none, last_name, string, within

MCORE = "megatron.core"


@dataclass(frozen=True)
class Reference:
    path: str
    instance: bool = False
    """It was reached through an object of a class, which may have more than the class shows."""


class Scope:
    """A name refers to mcore only if all its bindings in the scope agree."""

    def __init__(self, node: ast.AST, parent: Scope | None = None) -> None:
        self.node = node
        self.parent = parent
        self.bindings: dict[str, list[str | ast.AST]] = defaultdict(list)
        """An import's dotted name, an assigned value, or else the node that binds."""
        self.tried: set[str] = set()
        """Names bound in a `try` that imports mcore. They tell whether that worked."""
        self.settled: dict[str, bool] = {}
        """The truth of those names on this release, once their `try` has been walked."""
        self.chosen_by: dict[str, list[ast.expr]] = defaultdict(list)
        """For a flag that is set in the branches of an `if`, the test."""
        self._resolving: set[str] = set()
        values: dict[ast.AST, ast.AST] = {}
        for part in in_scope(ast.iter_child_nodes(node)):
            self._bind(part, values)

    def _bind(self, node: ast.AST, values: dict[ast.AST, ast.AST]) -> None:
        match node:
            case ast.Import(names):
                for alias in names:
                    path = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.bindings[alias.asname or path].append(path)
            case ast.ImportFrom(module, names, level):
                for alias in names:
                    path = f"{'.' * level}{module}.{alias.name}"
                    self.bindings[alias.asname or alias.name].append(path)
            case ast.Assign(targets, value):
                values |= dict.fromkeys(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                values[target] = value
            case ast.Name(name, ast.Store()):
                self.bindings[name].append(values.get(node, ast.Pass()))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self.bindings[name].append(node)
            case (
                ast.arg(name)
                | ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
            ):
                self.bindings[name].append(ast.Pass())
            case ast.Try() if any(map(_mentions_mcore, in_scope(node.body))):
                for part in in_scope([node]):
                    if isinstance(part, ast.alias):
                        self.tried.add(part.asname or part.name)
                    elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                        self.tried.add(part.id)
            case ast.If(test, body, orelse):
                for statement in *body, *orelse:
                    match statement:
                        case ast.Assign([ast.Name(name)], ast.Constant(bool())):
                            self.chosen_by[name].append(test)
        if isinstance(node, SCOPES) and self.parent is None:
            for part in ast.walk(node):
                for name in part.names if isinstance(part, ast.Global) else []:
                    self.bindings[name].append(ast.Pass())

    def settle(self, executed: list[ast.stmt]) -> None:
        """Note the flags that these statements of a `try` leave behind."""
        values: dict[str, bool] = {}
        for statement in executed:
            match statement:
                case ast.Import(names) | ast.ImportFrom(_, names):
                    values |= {alias.asname or alias.name: True for alias in names}
                case ast.Assign(targets, ast.Constant(value)):
                    values |= {x.id: bool(value) for x in targets if isinstance(x, ast.Name)}
        for name in values.keys() & self.tried:
            if len(self.bindings[name]) <= 2:  # One for success and one for failure.
                self.settled[name] = values[name]

    def owner(self, name: str) -> Scope | None:
        """The scope in which Python finds the name."""
        scope: Scope | None = self
        while scope:
            if name in scope.bindings and (scope is self or not scope._is_class):
                break
            scope = scope.parent
        return scope

    @property
    def _is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    def resolve(self, node: ast.AST) -> Reference | None:
        """The name below `megatron` that an expression stands for."""
        match node:
            case ast.Name(name):
                scope = self.owner(name)
                return scope._resolve_name(name) if scope else None
            case ast.Attribute(value, name) | ast.Call(
                ast.Name("getattr"), [value, ast.Constant(str(name))]
            ):
                owner = self.resolve(value)
                if owner and name.isidentifier():
                    return replace(owner, path=f"{owner.path}.{name}")
            case ast.Call(ast.Name("super"), []):
                base = self._only_base()  # A subclass may put more classes after it.
                return base and replace(base, instance=True)
            case ast.Call() if module := imported_by_call(node):
                return Reference(module)
            case ast.Call(function):
                called = self.resolve(function)
                if called and not called.instance:
                    return Reference(called.path, instance=True)
        return None

    def _resolve_name(self, name: str) -> Reference | None:
        if name in self._resolving:
            return None
        self._resolving.add(name)
        found = {
            Reference(x) if isinstance(x, str) else self.resolve(x)
            for x in self.bindings[name]
            if not is_none(x)
        }
        self._resolving.remove(name)
        only = found.pop() if len(found) == 1 else None
        return only if only and within(only.path, "megatron") else None

    def _only_base(self) -> Reference | None:
        if isinstance(self.node, FUNCTIONS) and (cls := self.parent) and cls.parent:
            match cls.node:
                case ast.ClassDef(bases=[base]):
                    return cls.parent.resolve(base)
        return None


def imported_by_call(node: ast.Call) -> str:
    """The mcore module that a call of `import_module` names."""
    name = string(node.args[0]) if node.args and last_name(node.func) == "import_module" else ""
    return name if within(name, MCORE) and all(map(str.isidentifier, name.split("."))) else ""


def _mentions_mcore(node: ast.AST) -> bool:
    match node:
        case ast.alias(name) | ast.ImportFrom(str(name)) | ast.Constant(str(name)):
            return within(name, "megatron")
    return False
