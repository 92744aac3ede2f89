"""Unless the permutation is fused, a token's expert outputs are added by half-precision atomics.

The order of the additions changes from run to run, and so does the rounding. In RL that shows as
an importance ratio other than 1 between two passes over the same weights.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions

from ..engine import Edits, Gate, Patch
from .source import upstream

_TARGET = "megatron.core.transformer.moe.moe_utils"


def _unpermute(stock: Callable[..., Any], permuted_tokens: Any, *args: Any, **options: Any) -> Any:
    by_atomics = (
        options.get("fused") is False and options.get("batch_invariant_inverse_map") is None
    )
    if not (by_atomics and permuted_tokens.is_cuda and permuted_tokens.element_size() == 2):
        return stock(permuted_tokens, *args, **options)
    return stock(permuted_tokens.float(), *args, **options).to(permuted_tokens.dtype)


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, "unpermute", _unpermute)


PATCHES = (
    Patch(
        name="moe_combine_fp32",
        kind="fix",
        target=_TARGET,
        gate=Gate(">=0.12", lambda module: mentions(module.unpermute, "scatter_add_")),
        reason="Unfused MoE layers add experts' outputs in bf16, in an order that varies by run.",
        install=_install,
        upstream=upstream("0.18.2", _TARGET),
        needs=("a GPU",),
        layer="unpermute",
    ),
)
