"""Names that mcore uses unconditionally, but binds properly only where Transformer Engine is."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions

from ..engine import Edits, Gate, Patch
from .source import MLA, upstream

_MOE = "megatron.core.transformer.moe.moe_utils"
_RANDOM = "megatron.core.tensor_parallel.random"
_IN_ORDER = ["TELinear", "fp8"]


def _mistakes_te_for_present(module: ModuleType) -> bool:
    if not getattr(module, "HAVE_TE", False) or sys.modules.get("transformer_engine") is not None:
        return False
    # The flag is wrong from 0.14, but does harm only where FP8 being off does not come first.
    used = [x for x in module.MultiLatentAttention.__init__.__code__.co_names if x in _IN_ORDER]
    return used == _IN_ORDER


def _gemm_is_unbound(module: ModuleType) -> bool:
    gating = getattr(module, "RouterGatingLinearFunction", None)
    used = gating is not None and mentions(gating.forward, "te_general_gemm")
    return used and not hasattr(module, "te_general_gemm")


def _recompute_needs_te(module: ModuleType) -> bool:
    function = getattr(module, "CheckpointWithoutOutputFunction", None)
    used = function is not None and mentions(function.forward, "FP8GlobalStateManager")
    return used and not hasattr(module, "FP8GlobalStateManager")


def _init_without_fp8(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)  # It reads its own default, `fp8=False`, as on.
    self.fp8 = False


def _install_recompute(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.CheckpointWithoutOutput, "__init__", _init_without_fp8)


def _install_placeholder(module: ModuleType, edits: Edits) -> None:
    edits.set(module, "QuantizedTensor", type("QuantizedTensor", (), {}))


PATCHES = (
    Patch(
        name="mla_te_flag",
        kind="fix",
        target=MLA,
        gate=Gate(">=0.16,<0.17", _mistakes_te_for_present),
        reason="MLA takes an absent Transformer Engine for present, and cannot be built.",
        install=lambda module, edits: edits.set(module, "HAVE_TE", False),
        upstream=upstream("0.16.1", MLA),
        needs=("no Transformer Engine",),
        layer="MLASelfAttention",
    ),
    Patch(
        name="mla_quantized_tensor",
        kind="fix",
        target=MLA,
        gate=Gate(">=0.20", lambda module: getattr(module, "QuantizedTensor", object) is None),
        reason="Without Transformer Engine, MLA's forward pass calls isinstance with None.",
        install=_install_placeholder,
        upstream=upstream("0.21.0", MLA),
        needs=("no Transformer Engine",),
        layer="MLASelfAttention",
    ),
    Patch(
        name="router_gemm",
        kind="fix",
        target=_MOE,
        gate=Gate(">=0.13,<0.17", _gemm_is_unbound),
        reason="Without Transformer Engine, the MoE router raises NameError.",
        install=lambda module, edits: edits.set(module, "te_general_gemm", None),
        upstream=upstream("0.16.1", _MOE),
        needs=("no Transformer Engine",),
        layer="RouterGatingLinearFunction",
    ),
    Patch(
        name="recompute_without_te",
        kind="fix",
        target=_RANDOM,
        gate=Gate(">=0.13,<0.20", _recompute_needs_te),
        reason="Without Transformer Engine, recomputing a layer's norms raises NameError.",
        install=_install_recompute,
        upstream=upstream("0.16.1", _RANDOM),
        needs=("no Transformer Engine",),
        layer="CheckpointWithoutOutput",
    ),
)
