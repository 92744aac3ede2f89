"""verl's multi-token prediction (MTP) methods have the signatures of older releases."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from types import ModuleType
from typing import Any

from mcore_compat.probes import takes

from ...engine import Edits, Gate, Patch
from .source import MTP, upstream

_POSTPROCESS, _EMBEDDINGS = "_megatron_gptmodel_postprocess", "_patched_get_embeddings_for_detach"


def _postprocess(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    unknown = {name: options.pop(name) for name in list(options) if not takes(stock, name)}
    if given := [
        name for name, value in unknown.items() if value is not None and value is not False
    ]:
        raise NotImplementedError(f"verl's MTP patch does not support {', '.join(given)}.")
    return stock(*args, **options)


def _embeddings(stock: Callable[..., Any], self: Any, *args: Any, **options: Any) -> Any:
    """mcore's own method, whose last two results are then cut from the graph as verl cuts them."""
    from megatron.core.utils import make_viewless_tensor

    hidden = options.get("hidden_states", args[3] if len(args) > 3 else None)
    *rolled, embedded, _ = self._get_embeddings_backup(*args, **options)
    return *rolled, embedded.detach(), make_viewless_tensor(hidden, True, keep_graph=False)


def _lacks_keywords(module: ModuleType) -> bool:
    stock = getattr(module.GPTModel, "_postprocess", None)
    if stock is None or not hasattr(module, _POSTPROCESS):
        return False
    return not all(takes(getattr(module, _POSTPROCESS), x) for x in signature(stock).parameters)


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _POSTPROCESS, _postprocess)
    edits.wrap(module, _EMBEDDINGS, _embeddings)


PATCHES = (
    Patch(
        name="verl_mtp",
        kind="fix",
        target=MTP,
        gate=Gate(">=0.20", _lacks_keywords),
        reason="verl's multi-token prediction methods raise TypeError for newer keywords.",
        install=_install,
        upstream=upstream(MTP),
        needs=("verl",),
    ),
)
