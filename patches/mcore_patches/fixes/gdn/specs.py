"""The spec of a GDN hybrid, without Transformer Engine and with its parameter names."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from mcore_compat.gdn.layout import GDN, gdn_variant

from ...engine import Edits, Gate, Patch
from ..source import upstream
from ..variants import BACKEND, SPECS, local_backend_if

_ATTENTION = "_get_self_attention_module_spec"


def _attention(stock: Callable[..., Any], config: Any, backend: Any = None) -> Any:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    from mcore_compat.local_backend import LayerNormColumnParallelLinear, LocalBackend
    from mcore_compat.norms import replace_norms

    if not isinstance(backend, LocalBackend):
        return stock(config, backend)
    names = "qk_layernorm", "multi_latent_attention", "qk_l2_norm", "normalization"
    layer = get_gpt_layer_local_spec(**{name: getattr(config, name) for name in names})
    replace_norms(layer)
    spec = layer.submodules.self_attention
    spec.metainfo["fuse_input_layernorm"] = not config.multi_latent_attention
    if not config.multi_latent_attention:
        spec.submodules.linear_qkv = LayerNormColumnParallelLinear
    return spec


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, BACKEND, local_backend_if(gdn_variant))
    edits.wrap(module, _ATTENTION, _attention)


PATCHES = (
    Patch(
        name="gdn_spec_local",
        kind="fix",
        target=SPECS,
        gate=Gate(">=0.16", lambda module: hasattr(module, _ATTENTION)),
        reason="The spec of a GDN hybrid cannot be built without Transformer Engine.",
        install=_install,
        upstream=upstream("0.18.2", SPECS),
        layer=f"{GDN}:",
    ),
)
