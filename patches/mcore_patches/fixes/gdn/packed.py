"""GDN refuses packs: before 0.18 always, and from 0.20 with `gdn_kernel_backend="torch"`."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.fla import fla_function
from mcore_compat.gdn.layout import GDN, gdn_attribute, gdn_modules
from mcore_compat.probes import mentions

from ...engine import Edits, Gate, Patch
from ..arguments import Call
from ..source import upstream
from ..temporary import temporarily

_boundaries: ContextVar[Any] = ContextVar("cu_seqlens", default=None)


def _convolve(x: Any, weight: Any, bias: Any, activation: str | None = None) -> Any:
    """Within each sequence, on `[1, channels, tokens]`."""
    from mcore_compat.kernels.gdn.stand_ins import portable

    convolve = portable("causal_conv1d", fla_function("causal_conv1d"))
    options = {"activation": activation, "cu_seqlens": _boundaries.get()}
    return convolve(x.mT.contiguous(), weight, bias, **options)[0].mT


@dataclass
class _PackedConv:
    """Stands in for the layer's `Conv1d`."""

    weight: Any
    bias: Any

    def __call__(self, x: Any) -> Any:
        return _convolve(x, self.weight.squeeze(1), self.bias)


def _packaged_conv(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return (stock if _boundaries.get() is None else _convolve)(*args, **options)


def _rule(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if (boundaries := _boundaries.get()) is not None:
        options["cu_seqlens"] = boundaries
    return stock(*args, **options)


def _boundaries_of(layer: Any, params: Any, hidden_states: Any) -> Any:
    if layer.config.deterministic_mode:
        raise NotImplementedError("Packed GDN does not support deterministic_mode.")
    padded = params.cu_seqlens_q_padded
    boundaries = params.cu_seqlens_q if padded is None else padded
    tokens, batch = len(hidden_states) * layer.sp_size, hidden_states.shape[1]
    if batch != 1 or (end := int(boundaries[-1])) != tokens:
        found = f"a batch of {batch}" if batch != 1 else f"{tokens} tokens and an end at {end}"
        raise ValueError(f"A pack is one row, and cu_seqlens ends with it. GDN got {found}.")
    return boundaries


def _forward(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, self, *args, **kwargs)
    params = call["packed_seq_params"]
    if params is None or params.qkv_format != "thd":
        return call.run(packed_seq_params=None)
    token = _boundaries.set(_boundaries_of(self, params, call["hidden_states"]))
    try:
        with temporarily(self, conv1d=_PackedConv(self.conv1d.weight, self.conv1d.bias)):
            return call.run(packed_seq_params=None)
    finally:
        _boundaries.reset(token)


def _refuses_packs(module: ModuleType) -> bool:
    """A fork that has added packs keeps its own way with them."""
    if not hasattr(module, "causal_conv1d_fn"):
        return False
    forward = module.GatedDeltaNet.forward
    return not any(mentions(forward, x) for x in ("cu_seqlens_q", "cu_seqlens_q_padded"))


def _install_layer(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.GatedDeltaNet, "forward", _forward)
    for name, around in {
        "chunk_gated_delta_rule": _rule,
        "causal_conv1d_fn": _packaged_conv,
    }.items():
        if stock := getattr(module, name):
            edits.set(module, name, partial(around, stock))


def _torch_kernel(stock: Callable[..., Any], name: str, *args: Any, **options: Any) -> Any:
    from mcore_compat.kernels.gdn.stand_ins import STAND_INS

    return (stock if options.get("cu_seqlens") is None else STAND_INS[name])(*args, **options)


def _has_torch_backend(module: ModuleType) -> bool:
    return hasattr(gdn_attribute("TransformerConfig"), "gdn_kernel_backend")


def _install_torch(_: ModuleType, edits: Edits) -> None:
    for module in gdn_modules():
        for name in ("chunk_gated_delta_rule", "chunk_gdn2"):
            if stock := vars(module).get(f"torch_{name}"):
                edits.set(module, f"torch_{name}", partial(_torch_kernel, stock, name))


PATCHES = (
    Patch(
        name="gdn_packed",
        kind="fix",
        target=GDN,
        gate=Gate(">=0.16,<0.18", _refuses_packs),
        reason="GDN refuses packed sequences.",
        install=_install_layer,
        upstream=upstream("0.16.1", GDN),
    ),
    Patch(
        name="gdn_torch_packed",
        kind="fix",
        target=GDN,
        gate=Gate(">=0.20", _has_torch_backend),
        reason='With gdn_kernel_backend="torch", GDN and GDN2 refuse packed sequences.',
        install=_install_torch,
        upstream=upstream("0.20.1", f"{GDN}.gdn"),
    ),
)
