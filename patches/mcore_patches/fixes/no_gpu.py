"""0.15 builds a CUDA allocator while it is imported, and goes on without one if the build fails.

It does not expect the IndexError that torch raises when there is no GPU to build for.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ..engine import Edits, Gate, Patch
from .source import upstream

# The package, because a patch of the failing module itself would come too late.
_INFERENCE = "megatron.core.inference"


def _build(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(*args, **kwargs)
    except IndexError as error:
        if kwargs.get("name") != "managed_alloc_runtime":
            raise
        raise RuntimeError("There is no GPU to build the allocator for.") from error


def install(_: ModuleType, edits: Edits) -> None:
    edits.wrap(import_module("torch.utils.cpp_extension"), "load_inline", _build)


def _builds_on_import(package: ModuleType) -> bool:
    path = Path(package.__path__[0], "unified_memory.py")
    return path.exists() and any(
        isinstance(node, ast.Name) and node.id == "load_inline"
        for statement in ast.parse(path.read_bytes()).body
        if not isinstance(statement, (ast.FunctionDef, ast.ClassDef))
        for node in ast.walk(statement)
    )


PATCHES = (
    Patch(
        name="import_without_gpu",
        kind="fix",
        target=_INFERENCE,
        gate=Gate(">=0.15,<0.16", _builds_on_import),
        reason="Without a GPU, importing megatron.core raises IndexError.",
        install=install,
        upstream=upstream("0.15.3", f"{_INFERENCE}.unified_memory"),
        needs=("no GPU", "a CUDA toolkit"),
        layer=f"{_INFERENCE}.unified_memory:",
    ),
)
