"""Where flash-linear-attention (fla) keeps the functions that mcore uses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_CONVOLUTION = "modules.convolution", "modules.causal_conv1d"
# Before fla 0.6, and since.
HOMES = {
    "causal_conv1d": _CONVOLUTION,
    "causal_conv1d_update": _CONVOLUTION,
    "l2norm": ("modules.l2norm", "modules.norm.l2norm"),
    "rms_norm_gated": ("modules.fused_norm_gate", "modules.norm.fused_norm_gate"),
    "chunk_gated_delta_rule": ("ops.gated_delta_rule",),
    "fused_recurrent_gated_delta_rule": ("ops.gated_delta_rule",),
    "chunk_gdn2": ("ops.gdn2",),
    "chunk_kda": ("ops.kda",),
    "build_cp_context": ("ops.cp",),
}


@cache
def fla_function(name: str) -> Callable[..., Any] | None:
    """None if fla is absent or too old for it."""
    if find_spec("fla"):
        for home in HOMES[name]:
            if find_spec(f"fla.{home.rpartition('.')[0]}") and find_spec(f"fla.{home}"):
                return getattr(import_module(f"fla.{home}"), name, None)
    return None


def miscompiled_on_hopper() -> bool:
    """Whether fla's GDN backward pass calls a kernel that this Triton compiles wrongly."""
    from .versions import in_range  # Late, because `import mcore_patches` loads this module.

    if fla_function("chunk_gated_delta_rule") is None:
        return False
    modules = [
        x
        for name, x in list(sys.modules.items())
        if name.startswith("fla.ops.gated_delta_rule.chunk")
    ]
    uses_it = any(hasattr(module, "chunk_bwd_dqkwg") for module in modules)
    return uses_it and in_range(import_module("triton").__version__, ">=3.4,<3.7.1")
