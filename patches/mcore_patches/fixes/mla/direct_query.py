"""From 0.19, MLA without a query LoRA rank refuses the query norm that the local spec names."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..source import MLA, upstream

_RESOLVER = "_resolve_qk_norm_config"


def _resolve(stock: Callable[..., Any], self: Any, submodules: Any) -> Any:
    from megatron.core.transformer.identity_op import IdentityOp

    from mcore_compat.specs import without_query_norm

    # Other specs build, some with a norm in `linear_q_proj` that their weights now depend on.
    if self.config.q_lora_rank is None and submodules.q_layernorm not in (None, IdentityOp):
        return without_query_norm(submodules)
    return stock(self, submodules)


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.MLASelfAttention, _RESOLVER, _resolve)


PATCHES = (
    Patch(
        name="mla_direct_query",
        kind="fix",
        target=MLA,
        gate=Gate(">=0.19", lambda module: hasattr(module.MLASelfAttention, _RESOLVER)),
        reason="The local MLA spec with qk_layernorm and no query LoRA rank cannot be built.",
        install=_install,
        upstream=upstream("0.19.0", MLA),
        layer="MLASelfAttention",
    ),
)
