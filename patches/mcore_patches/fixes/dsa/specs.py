"""The spec builder for attention variants refuses DSA at first, and needs Transformer Engine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from mcore_compat.probes import mentions

from ...engine import Edits, Gate, Patch
from ..arguments import Call
from ..source import DSA, upstream
from ..variants import BACKEND, SPECS, local_backend_if

_DISPATCH = "get_experimental_attention_variant_module_spec"
_BUILD = "get_dsa_module_spec_for_backend"


def _dispatch(
    module: ModuleType, stock: Callable[..., Any], config: Any, backend: Any = None
) -> Any:
    if config.experimental_attention_variant != "dsa":
        return stock(config, backend)
    spec = getattr(module, _BUILD)(config, backend or getattr(module, BACKEND)(config))
    spec.metainfo["fuse_input_layernorm"] = False
    return spec


def _build(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """MLA takes its down projections from a closed list of classes."""
    from mcore_compat.local_backend import LocalBackend

    call = Call(stock, *args, **kwargs)
    spec, backend = call.run(), call["backend"]
    if isinstance(backend, LocalBackend):
        layers = getattr(spec.submodules, "self_attention", spec).submodules
        layers.linear_q_down_proj = layers.linear_kv_down_proj = backend.column_parallel_linear()
    return spec


def _refuses_dsa(module: ModuleType) -> bool:
    return hasattr(module, _DISPATCH) and not mentions(getattr(module, _DISPATCH), _BUILD)


def _install_dispatch(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _DISPATCH, partial(_dispatch, module))


def _install_local(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _BUILD, _build)
    if hasattr(module, BACKEND):
        edits.wrap(
            module, BACKEND, local_backend_if(lambda x: x.experimental_attention_variant == "dsa")
        )


PATCHES = (
    Patch(
        name="dsa_spec",
        kind="fix",
        target=SPECS,
        gate=Gate(">=0.16,<0.18", _refuses_dsa),
        reason='The spec builder refuses the variant "dsa".',
        install=_install_dispatch,
        upstream=upstream("0.16.1", SPECS),
        layer=f"{DSA}:DSAttention",
    ),
    Patch(
        name="dsa_spec_local",
        kind="fix",
        target=SPECS,
        gate=Gate(">=0.16", lambda module: hasattr(module, _BUILD)),
        reason="The DSA spec cannot be built without Transformer Engine.",
        install=_install_local,
        upstream=upstream("0.18.2", SPECS),
        layer=f"{DSA}:DSAttention",
    ),
)
