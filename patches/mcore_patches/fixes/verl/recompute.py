"""verl replaces the backward pass of mcore's recompute, to free inputs that MoE layers keep alive.

Its copy needs names that 0.21 lacks, and it frees storage that other tensors still share. Here
mcore's own pass runs, and its private copies of the inputs then let go of their storage.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from .source import PATCH, upstream

_APPLY = "apply_patch_megatron_recomputation_backward"
_MOVED = "detach_variable", "gather_split_1d_tensor", "safely_set_viewless_tensor_data"


def _backward(stock: Callable[..., Any], ctx: Any, *grads: Any) -> Any:
    run = ctx.run_function
    copies: list[Any] = []

    def recorded(*inputs: Any) -> Any:
        copies.extend(x for x in inputs if getattr(x, "requires_grad", False) and x.is_leaf)
        return run(*inputs)

    ctx.run_function = recorded
    try:
        results = stock(ctx, *grads)
    finally:
        ctx.run_function = run
    for copy in copies:
        copy.grad, copy.data = None, copy.new_empty(0)
    return results


def _install(module: ModuleType, edits: Edits) -> None:
    @cache
    def release_inputs() -> None:
        from megatron.core.tensor_parallel.random import CheckpointFunction

        edits.wrap(CheckpointFunction, "backward", _backward)

    edits.wrap(module, _APPLY, lambda stock: release_inputs())


PATCHES = (
    Patch(
        name="verl_recompute",
        kind="fix",
        target=PATCH,
        gate=Gate(">=0.12", lambda module: hasattr(module, _APPLY)),
        reason="verl's recompute frees memory that is still in use, and cannot be applied to 0.21.",
        install=_install,
        covers=tuple(f"megatron.core.tensor_parallel.random.{name}" for name in _MOVED),
        upstream=upstream(PATCH),
        needs=("verl",),
        layer=_APPLY,
    ),
)
