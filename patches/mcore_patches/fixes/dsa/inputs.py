"""The indexer reads the layer's input `x` and its compressed query `qr`, which must reach it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.probes import takes

from ...engine import Edits, Gate, Patch
from ..source import ABSORBED, DSA, MLA, upstream
from ..temporary import temporarily
from .short import passes_up_projection

_TENSORS = ("query", "key", "value", "attention_mask", "x", "qr")


def has_dsa_core(layer: Any) -> bool:
    return isinstance(layer.core_attention, getattr(sys.modules.get(DSA), "DSAttention", ()))


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel import checkpoint

    rest = [kwargs.pop(name, None) for name in _TENSORS[len(args) :]]
    return checkpoint(partial(forward, **kwargs), False, *args, *rest)


def _recompute(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Take the layer's plain path, which passes both inputs, and checkpoint the core itself."""
    if not (self.checkpoint_core_attention and self.training and has_dsa_core(self)):
        return stock(self, *args, **kwargs)
    core = self.core_attention
    with (
        temporarily(self, checkpoint_core_attention=False),
        temporarily(core, forward=partial(_checkpointed, core.forward)),
    ):
        return stock(self, *args, **kwargs)


def _reorder(core: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    query, key, value, x, qr, attention_mask = args
    return query, key, value, attention_mask, x, qr


def _absorbed(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not has_dsa_core(self):
        return stock(self, *args, **kwargs)
    with self.core_attention.register_forward_pre_hook(_reorder):
        return _recompute(stock, self, *args, **kwargs)


def _install_absorbed(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.AbsorbedMLASelfAttention, "forward", _absorbed)
    if not hasattr(module, "tensor_parallel"):  # 0.17 recomputes with it, but never imports it.
        edits.set(module, "tensor_parallel", sys.modules["megatron.core.tensor_parallel"])


def _require_inputs(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_TENSORS, args, strict=False)) | kwargs
    for name, what in {"qr": "q_compressed", "x": "hidden_states"}.items():
        if given.get(name) is None:
            raise ValueError(
                f"DSA's indexer needs the layer's {what}, as `{name}`, but got none. Set "
                'experimental_attention_variant="dsa"; code that replaces MLA\'s methods must '
                "return q_compressed and pass both on."
            )
    return stock(self, *args, **kwargs)


def _drops_inputs(module: ModuleType) -> bool:
    layer = module.MultiLatentAttention
    passes_extras = takes(layer._checkpointed_attention_forward, "core_attention_extra_kwargs")
    return not passes_extras and "qr" in inspect.unwrap(layer.forward).__code__.co_consts


PATCHES = (
    Patch(
        name="dsa_recompute",
        kind="fix",
        target=MLA,
        gate=Gate(">=0.16,<0.19", _drops_inputs),
        reason="Under core-attention recompute, DSA gets neither x nor q_compressed.",
        install=lambda module, edits: edits.wrap(
            module.MultiLatentAttention, "forward", _recompute
        ),
        upstream=upstream("0.18.2", MLA),
        layer=f"{DSA}:DSAttention",
    ),
    Patch(
        name="dsa_absorbed",
        kind="fix",
        target=ABSORBED,
        gate=Gate(">=0.17,<0.19", lambda module: not passes_up_projection(module)),
        reason="Absorbed MLA passes x, q_compressed and the mask to DSA in the wrong order.",
        install=_install_absorbed,
        upstream=upstream("0.18.2", ABSORBED),
        layer="AbsorbedMLASelfAttention",
    ),
    Patch(
        name="dsa_missing_inputs",
        kind="fix",
        target=DSA,
        gate=Gate(">=0.16", lambda module: takes(module.DSAttention.forward, "qr")),
        reason="Where q_compressed does not reach DSA, the error does not say so.",
        install=lambda module, edits: edits.wrap(module.DSAttention, "forward", _require_inputs),
        upstream=upstream("0.18.2", DSA),
        layer="DSAttention",
    ),
)
