"""Recognises the tests by which code adapts to the mcore it finds, and settles the plain ones."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from packaging.version import InvalidVersion, Version

from .api import Api
from .scopes import MCORE, Scope
from .syntax import last_name, string

_INSPECTORS = {"dir", "fields", "getattr", "getfullargspec", "hasattr", "signature", "vars"}
_INSPECTED = {"__dataclass_fields__", "__dict__", "__members__", "co_varnames"}
# A flag from another file or on an object cannot be traced, so its name has to tell.
_FLAG = re.compile(r"(^|_)(has|have|supports?|version|mcore\w*\d)(_|$)", re.IGNORECASE)
_HELPER_STATEMENTS = 5  # A longer function inspects mcore for its own ends, not for its caller.
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Conditions:
    def __init__(self, api: Api, version: str) -> None:
        self._api = api
        self._version = version

    def excludes(self, test: ast.expr, scope: Scope, outcome: bool) -> bool:
        """Whether the test may keep this release from the code that runs on that outcome."""
        known = self._value(test, scope, frozenset())
        if isinstance(known, bool):
            return known != outcome
        match test:
            case ast.BoolOp(_, values):
                return any(self.excludes(x, scope, outcome) for x in values)
            case ast.UnaryOp(ast.Not(), operand):
                return self.excludes(operand, scope, not outcome)
        return _probes(test, scope, set())

    def _value(self, node: object, scope: Scope, seen: frozenset[str]) -> Any:
        """A truth value, a string or a version; None if it is not known."""
        match node:
            case ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"):
                return False
            case ast.Constant(str(text)):
                return text
            case ast.Name() | ast.Attribute() if self._is_version(node, scope):
                return self._version
            case ast.Name(name) if name not in seen and (owner := scope.owner(name)):
                if name in owner.tried:
                    return owner.settled.get(name)
                if len(owner.bindings[name]) == 1:
                    return self._value(owner.bindings[name][0], owner, seen | {name})
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as how], [ast.Constant(None)]):
                if (owner := scope.owner(name)) and name in owner.settled:
                    return owner.settled[name] == isinstance(how, ast.IsNot)
            case ast.UnaryOp(ast.Not(), operand):
                known = self._value(operand, scope, seen)
                return not known if isinstance(known, bool) else None
            case ast.Call(ast.Name("hasattr"), [subject, ast.Constant(str(name))]):
                found = scope.resolve(subject)
                if found and not found.instance and name.isidentifier():
                    things = self._api.find(f"{found.path}.{name}")
                    return None if None in things else bool(things)
            case ast.Call(function, [argument]) if last_name(function) in ("parse", "Version"):
                try:
                    return Version(str(self._value(argument, scope, seen)))
                except InvalidVersion:
                    return None
            case ast.Compare(left, [how], [right]) if type(how) in _COMPARISONS:
                sides = [self._value(x, scope, seen) for x in (left, right)]
                if all(isinstance(x, Version) for x in sides):
                    return _COMPARISONS[type(how)](*sides)
        return None

    def _is_version(self, node: ast.AST, scope: Scope) -> bool:
        found = scope.resolve(node)
        return bool(found and found.path.startswith(MCORE) and found.path.endswith(".__version__"))


def _probes(test: ast.AST, scope: Scope, seen: set[tuple[Scope, str]]) -> bool:
    """Whether the value comes from a look at mcore, through any number of variables."""
    for node in ast.walk(test):
        match node:
            case ast.Call(function, [subject, *_]) if last_name(function) in _INSPECTORS:
                if scope.resolve(subject):
                    return True
            case ast.Attribute(_, name) if name in _INSPECTED or _FLAG.search(name):
                return True
            case ast.Constant() if re.fullmatch(r"megatron[-_.]core[\w.]*", string(node)):
                return True
            case ast.Name(name) if _variable_probes(name, scope, seen):
                return True
    return False


def _variable_probes(name: str, scope: Scope, seen: set[tuple[Scope, str]]) -> bool:
    owner = scope.owner(name)
    if owner is None:
        return bool(_FLAG.search(name))
    if (owner, name) in seen:
        return False
    seen.add((owner, name))
    for source in *owner.bindings[name], *owner.chosen_by[name]:
        if isinstance(source, ast.expr):
            found = _probes(source, owner, seen)
        elif isinstance(source, ast.FunctionDef) and len(source.body) <= _HELPER_STATEMENTS:
            found = _probes(source, Scope(source, owner), seen)
        else:
            found = bool(_FLAG.search(name))
        if found:
            return True
    return name in owner.tried and name not in owner.settled
