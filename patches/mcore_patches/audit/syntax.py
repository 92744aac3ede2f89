"""Small questions about syntax trees."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
SCOPES = *FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
UNREADABLE = OSError, SyntaxError, ValueError, RecursionError


def parse(path: Path) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as for an invalid escape in someone's docstring.
        return ast.parse(path.read_bytes(), str(path))


def dotted(node: ast.AST) -> str:
    """The text of `a.b.c`; empty for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c` and for `c`."""
    return node.attr if isinstance(node, ast.Attribute) else dotted(node)


def string(node: ast.AST) -> str:
    """The value of a string literal; empty for anything else."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def is_none(node: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def within(name: str, prefix: str) -> bool:
    return f"{name}.".startswith(f"{prefix}.")


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all below them, without the insides of nested scopes."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from in_scope(ast.iter_child_nodes(node))
