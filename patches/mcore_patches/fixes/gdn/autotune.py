"""Before 0.6, fla compiles and tunes its convolution anew for every 1,024 tokens of pack size.

Its L2 norm does the same in larger steps. The argument that causes it, `NB`, is otherwise unused.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch

_SOURCE = "https://github.com/fla-org/flash-linear-attention/blob/v0.5.2"
_TARGETS = {"conv": "fla.modules.conv.triton.kernels", "l2norm": "fla.modules.l2norm"}


def _kernels(module: ModuleType) -> list[Any]:
    from triton import KernelInterface

    kernels = [x for x in vars(module).values() if isinstance(x, KernelInterface)]
    return [kernel for kernel in kernels if "NB" in kernel.arg_names]


def _run(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Small inputs stay apart: what wins on them says little about the others."""
    return stock(*args, **options | {"NB": min(options["NB"], 2)})


def _install(module: ModuleType, edits: Edits) -> None:
    for kernel in _kernels(module):
        edits.set(kernel, "run", partial(_run, kernel.run))


PATCHES = tuple(
    Patch(
        name=f"fla_{name}_autotune",
        kind="speed-up",
        target=target,
        gate=Gate(">=0.16", lambda module: bool(_kernels(module))),
        reason="fla compiles and tunes this kernel again for each new range of pack sizes.",
        install=_install,
        upstream=f"{_SOURCE}/{target.replace('.', '/')}.py",
        needs=("a GPU", "fla-core 0.4 or 0.5"),
    )
    for name, target in _TARGETS.items()
)
