"""Walks a user's file, and notes each use of mcore that would raise on the release."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from .api import Api
from .conditions import Conditions
from .scopes import MCORE, Scope, imported_by_call
from .signatures import takes
from .syntax import FUNCTIONS, SCOPES, last_name, string, within

Kind = Literal["import", "attribute", "keyword"]
_JUMPS = ast.Return, ast.Continue, ast.Break


@dataclass
class Gap:
    line: int
    kind: Kind
    name: str
    """The dotted name as it is used. A keyword's is its callable's, then the keyword."""
    missing: str
    """The shortest start of `name` that the release lacks."""
    error: type[Exception]
    guarded: bool
    scope: Scope = field(repr=False)


def _catches(names: Iterable[ast.expr], error: type[Exception]) -> bool:
    caught = {last_name(x) for name in names for x in ast.walk(name)}
    return any(x.__name__ in caught for x in error.__mro__)


def _handles(handler: ast.ExceptHandler, error: type[Exception]) -> bool:
    return handler.type is None or _catches([handler.type], error)


def _passes_on(handler: ast.ExceptHandler) -> bool:
    """It cleans up, or rewords any error at all: its author did not expect this one."""
    last = handler.body[-1]
    return isinstance(last, ast.Raise) and (last.exc is None or _handles(handler, Exception))


class Walker(ast.NodeVisitor):
    def __init__(self, api: Api, conditions: Conditions, tree: ast.Module) -> None:
        self.gaps: list[Gap] = []
        self.supplied: set[str] = set()
        """The names that this file puts into mcore."""
        self.replaced: set[str] = set()
        """Those, and the names that it reads and then replaces."""
        self._api = api
        self._conditions = conditions
        self._scope = Scope(tree)
        self._guarded = False
        self._lazy_annotations = "__future__.annotations" in self._scope.bindings.get(
            "annotations", []
        )
        self._block(tree.body)

    # Uses.

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._has_module(alias, alias.name, alias.name)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "" if node.level else node.module or ""
        for alias in node.names:
            name = f"{module}.{alias.name}".removesuffix(".*")
            if not self._has_module(alias, module, name) or alias.name == "*":
                continue
            if not self._api.member(self._api.module(module), alias.name):
                self._note(alias.lineno, "import", name, name, ImportError)

    def _has_module(self, node: ast.alias | ast.Call, module: str, name: str) -> bool:
        if not within(module, MCORE):
            return False
        parts = module.split(".")
        for start in (".".join(parts[:end]) for end in range(2, len(parts) + 1)):
            if not self._api.module(start):
                self._note(node.lineno, "import", name, start, ModuleNotFoundError)
                return False
        return True

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.visit(node.value)
        if isinstance(node.ctx, ast.Store):
            self._set(node.value, node.attr)
        else:
            self._get(node, node.value, node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self.generic_visit(node)
        name = string(node.slice)
        if isinstance(node.ctx, ast.Store) and last_name(node.value) == "modules" and name:
            self.supplied.add(name)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("getattr"), [owner, name]):
                self._get(node, owner, string(name))
            case ast.Call(ast.Name("setattr"), [owner, name, _]):
                self._set(owner, string(name))
            case _ if module := imported_by_call(node):
                self._has_module(node, module, module)
            case ast.Call(function, _, keywords) if last_name(function) != "partial":
                self._call(function, keywords)
            case ast.Call(_, [function, *_], keywords):
                self._call(function, keywords)

    def _call(self, function: ast.expr, keywords: list[ast.keyword]) -> None:
        called = self._scope.resolve(function) if keywords else None
        if not called or not within(called.path, MCORE):
            return
        # Calling an object is not calling its class.
        owner = isinstance(function, ast.Attribute) and self._scope.resolve(function.value)
        if called.instance and not owner:
            return
        things = self._api.find(called.path)
        for keyword in keywords:
            if things and keyword.arg and not any(takes(self._api, x, keyword.arg) for x in things):
                name = f"{called.path}.{keyword.arg}"
                self._note(keyword.lineno, "keyword", name, name, TypeError)

    def _get(self, node: ast.expr, value: ast.expr, attribute: str) -> None:
        owner = self._scope.resolve(value)
        if not owner or owner.instance or not attribute.isidentifier():
            return
        name = f"{owner.path}.{attribute}"
        # An owner that is missing has been noted where it was first named.
        if within(name, MCORE) and self._api.find(owner.path) and not self._api.find(name):
            self._note(node.end_lineno or node.lineno, "attribute", name, name, AttributeError)

    def _set(self, value: ast.expr, attribute: str) -> None:
        owner = self._scope.resolve(value)
        if not owner or not attribute:
            return
        name = self._api.canonical(f"{owner.path}.{attribute}")
        self.replaced.add(name)
        # `old = m.f; m.f = new` does not supply `f`: it needs it.
        before = (x for x in self.gaps if not x.guarded and x.scope in self._enclosing())
        if not owner.instance and all(self._api.canonical(x.missing) != name for x in before):
            self.supplied.add(name)

    def _enclosing(self) -> Iterator[Scope]:
        scope: Scope | None = self._scope
        while scope:
            yield scope
            scope = scope.parent

    def _note(self, line: int, kind: Kind, name: str, missing: str, error: type[Exception]) -> None:
        self.gaps.append(Gap(line, kind, name, missing, error, self._guarded, self._scope))

    # Order and scopes.

    def generic_visit(self, node: ast.AST) -> None:
        outer = self._scope
        inner = Scope(node, outer) if isinstance(node, SCOPES) else outer
        has_head = isinstance(node, (*FUNCTIONS, ast.ClassDef))
        for name, value in ast.iter_fields(node):
            if name in ("annotation", "returns") and self._lazy_annotations:
                continue
            self._scope = outer if has_head and name != "body" else inner
            children = value if isinstance(value, list) else [value]
            self._block([x for x in children if isinstance(x, ast.AST)])
        self._scope = outer

    def visit_Assign(self, node: ast.Assign) -> None:
        self._block([node.value, *node.targets])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        unevaluated = self._lazy_annotations or isinstance(self._scope.node, FUNCTIONS)
        self._block(
            filter(None, [node.value, node.target, None if unevaluated else node.annotation])
        )

    # Guards.

    @contextmanager
    def _guard(self, guarded: bool) -> Iterator[None]:
        before = self._guarded
        self._guarded |= guarded
        yield
        self._guarded = before

    def _block(self, nodes: Iterable[ast.AST], guarded: bool = False) -> None:
        with self._guard(guarded):
            for node in nodes:
                self.visit(node)

    def _excludes(self, test: ast.expr, outcome: bool) -> bool:
        return self._conditions.excludes(test, self._scope, outcome)

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._block(node.body, self._excludes(node.test, True))
        self._block(node.orelse, self._excludes(node.test, False))
        # After an early exit, the rest of the block is the other branch.
        for branch, outcome in (node.body, True), (node.orelse, False):
            if branch and isinstance(branch[-1], (*_JUMPS, ast.Raise)):
                self._guarded |= self._excludes(node.test, not outcome)

    def visit_Assert(self, node: ast.Assert) -> None:
        self.generic_visit(node)
        self._guarded |= self._excludes(node.test, True)

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self._block([node.body], self._excludes(node.test, True))
        self._block([node.orelse], self._excludes(node.test, False))

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        with self._guard(False):
            for value in node.values:
                self.visit(value)
                self._guarded |= self._excludes(value, isinstance(node.op, ast.And))

    def _attempt(self, body: list[ast.stmt]) -> list[Gap]:
        """The gaps that raise in this block, and not later in a function that it defines."""
        start = len(self.gaps)
        self._block(body)
        return [gap for gap in self.gaps[start:] if not gap.guarded and self._runs_here(gap.scope)]

    def _runs_here(self, scope: Scope | None) -> bool:
        while scope and scope is not self._scope and not isinstance(scope.node, FUNCTIONS):
            scope = scope.parent
        return scope is self._scope

    def visit_Try(self, node: ast.Try) -> None:
        start = len(self.gaps)
        taken = None
        for gap in self._attempt(node.body):
            handler = next((x for x in node.handlers if _handles(x, gap.error)), None)
            if handler and not _passes_on(handler):
                taken = handler
                for skipped in self.gaps[self.gaps.index(gap, start) :]:
                    skipped.guarded = True
                break
        for handler in node.handlers:  # A fallback matters only on a release that needs it.
            self._block(handler.body, handler is not taken)
        self._block(node.orelse, taken is not None)
        self._block(node.finalbody)
        self._scope.settle(taken.body if taken else [*node.body, *node.orelse])
        self._guarded |= taken is not None and isinstance(taken.body[-1], _JUMPS)

    def visit_TryStar(self, node: Any) -> None:
        self.visit_Try(node)

    def visit_With(self, node: ast.With) -> None:
        self._block(node.items)
        calls = [x.context_expr for x in node.items if isinstance(x.context_expr, ast.Call)]
        errors = [y for x in calls if last_name(x.func) in ("suppress", "raises") for y in x.args]
        failed = False
        for gap in self._attempt(node.body):
            gap.guarded = failed = failed or _catches(errors, gap.error)
