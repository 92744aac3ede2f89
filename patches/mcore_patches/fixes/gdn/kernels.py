"""Which of fla's kernels GDN calls, and what it calls where they cannot run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.fla import HOMES, fla_function, miscompiled_on_hopper
from mcore_compat.gdn.layout import GDN, gdn_attribute, gdn_modules

from ...engine import Edits, Gate, Patch
from ..source import upstream

_RULE = "chunk_gated_delta_rule"
_FLAGS = {"HAVE_FLA": _RULE, "HAVE_FLA_GDN2": "chunk_gdn2", "HAVE_FLA_KDA": "chunk_kda"}
# A failed import leaves these unbound in some releases, beside the name that it sets to None.
_UNBOUND = {"l2norm": _RULE, "build_cp_context": _RULE, "rms_norm_gated": "chunk_kda"}


def _bind(edits: Edits, functions: dict[str, Any]) -> None:
    """In every module that has the name: the package's modules import them by value."""
    flags = {flag: True for flag, name in _FLAGS.items() if name in functions}
    for module in gdn_modules():
        for name, value in (functions | flags).items():
            if vars(module).keys() & {name, _UNBOUND.get(name)}:
                edits.set(module, name, value)


def _overlooks_fla(module: ModuleType) -> bool:
    return not module.HAVE_FLA and fla_function(_RULE) is not None


def _install_moved(module: ModuleType, edits: Edits) -> None:
    _bind(edits, {name: found for name in HOMES if (found := fla_function(name))})


def _avoid_backward(
    stock: Callable[..., Any], q: Any, k: Any, v: Any, g: Any, *args: Any, **options: Any
) -> Any:
    """KDA is GDN with a decay for each channel, on other kernels.

    They also run where no gradient is needed, so that scoring and training passes agree.
    mcore's inference keeps GDN's own: it passes gates and states that KDA would read otherwise.
    """
    import torch

    inference = options.get("use_gate_in_kernel") or options.get("output_final_state")
    if inference or not q.is_cuda or torch.cuda.get_device_capability(q.device)[0] != 9:
        return stock(q, k, v, g, *args, **options)
    if (kda := fla_function("chunk_kda")) is None:
        raise ImportError("On this GPU and Triton, GDN's gradients need fla-core 0.4 or later.")
    return kda(q, k, v, g.float()[..., None].expand(*g.shape, k.shape[-1]), *args, **options)


def _may_be_miscompiled(module: ModuleType) -> bool:
    return gdn_attribute(_RULE) is not None and miscompiled_on_hopper()


def _install_hopper(module: ModuleType, edits: Edits) -> None:
    _bind(edits, {_RULE: partial(_avoid_backward, gdn_attribute(_RULE))})


def _install_stand_ins(module: ModuleType, edits: Edits) -> None:
    from mcore_compat.kernels.gdn.stand_ins import STAND_INS, portable

    _bind(edits, {name: portable(name, gdn_attribute(name)) for name in STAND_INS})


PATCHES = (
    Patch(
        name="gdn_fla_moved",
        kind="fix",
        target=GDN,
        gate=Gate(">=0.16", _overlooks_fla),
        reason="fla 0.6 moved its modules, so GDN takes it for missing.",
        install=_install_moved,
        upstream=upstream("0.16.1", GDN),
        needs=("fla-core 0.6",),
    ),
    Patch(
        name="gdn_hopper_backward",
        kind="fix",
        target=GDN,
        gate=Gate(">=0.16", _may_be_miscompiled),
        reason="On Hopper with Triton 3.4 to 3.7.0, fla's GDN backward pass is wrong, or raises.",
        install=_install_hopper,
        upstream="https://github.com/fla-org/flash-linear-attention/issues/640",
        needs=("a Hopper GPU", "fla-core 0.4 or 0.5", "Triton 3.4 to 3.7.0"),
    ),
    Patch(
        name="gdn_without_fla",
        kind="fix",
        target=GDN,
        gate=Gate(">=0.16", lambda module: hasattr(module, "HAVE_FLA")),
        reason="GDN cannot be built without fla, and fla's kernels need a GPU and half precision.",
        install=_install_stand_ins,
        upstream=upstream("0.16.1", GDN),
        needs=("no fla-core",),
    ),
)
