"""Before 0.19, mcore's indexer is not that of DeepSeek-V3.2 and GLM-5.

It rotates the other half of each head, and reads the query latent before its norm. Weights that
were trained on it depend on both, so the config has to say which indexer it means. It asks for the
published one with `dsa_indexer_rope_interleaved`, a field that came with that indexer in 0.19.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..callers import is_bridged, overrides
from ..source import ABSORBED, DSA, MLA, upstream
from .core import has_own_indexer
from .inputs import has_dsa_core

_FIELD = "dsa_indexer_rope_interleaved"
# None of these calls the constructor of another.
_HOSTS = (
    (MLA, "MLASelfAttention"),
    (MLA, "FusedMLASelfAttention"),
    (ABSORBED, "AbsorbedMLASelfAttention"),
)
_UNCLEAR = (
    "A bridge built this DSA model, but before megatron-core 0.19 the indexer picks other keys "
    "than those of the published DeepSeek-V3.2 and GLM-5. For published weights, set the config's "
    f"{_FIELD} (True for GLM-5, False for DeepSeek-V3.2), or use megatron-core 0.19 or later with "
    "a bridge that sets it. For weights that were trained on this release's own indexer, set "
    "MCORE_PATCHES_SKIP=dsa_published."
)


def _mark_latent(projection: Any, inputs: tuple[Any, ...]) -> None:
    inputs[0].lacks_query_norm = True


def _normalize_latent(projection: Any, core: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A caller that applies the norm itself passes another tensor, which has no mark."""
    import torch

    from mcore_compat.norms import normalize

    def normalized(x: Any) -> Any:
        if not getattr(x, "lacks_query_norm", False):
            return x
        weights = projection.layer_norm_weight, projection.layer_norm_bias
        with torch.no_grad():
            return normalize(x, *weights, projection.eps, core.config.layernorm_zero_centered_gamma)

    return tuple(map(normalized, args)), {name: normalized(x) for name, x in kwargs.items()}


def _init(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    core, config = self.core_attention, self.config
    if not has_dsa_core(self) or has_own_indexer(core):
        return
    has_own_rope = overrides(core.indexer, "_apply_rope")
    if getattr(config, _FIELD, None) is None:
        if is_bridged(config) and not has_own_rope:
            raise ValueError(_UNCLEAR)
        return
    if (getattr(config, "dsa_indexer_topk_freq", None) or 1) > 1 and not overrides(core, "forward"):
        raise ValueError("DSA with shared indices needs megatron-core 0.19 or later.")
    from mcore_compat.dsa import rotate_leading_channels

    if not has_own_rope:
        rotate_leading_channels(core.indexer)
    projection = getattr(self, "linear_q_up_proj", None)
    if hasattr(projection, "layer_norm_weight"):
        self.linear_q_up_proj.register_forward_pre_hook(_mark_latent)
        core.register_forward_pre_hook(partial(_normalize_latent, projection), with_kwargs=True)


def _lacks_published_indexer(module: ModuleType) -> bool:
    return not hasattr(module.TransformerConfig, _FIELD)


def _install(module: ModuleType, edits: Edits) -> None:
    for home, name in _HOSTS:
        if find_spec(home) and (host := getattr(import_module(home), name, None)):
            edits.wrap(host, "__init__", _init)


PATCHES = (
    Patch(
        name="dsa_published",
        kind="fix",
        target=DSA,
        gate=Gate(">=0.16,<0.19", _lacks_published_indexer),
        reason="With published weights, the indexer silently picks the wrong keys.",
        install=_install,
        upstream=upstream("0.18.2", DSA),
        layer="DSAttention",
    ),
)
