"""mcore sums the gradient of every `q_layernorm` over the tensor-parallel ranks.

That suits a norm on each rank's own heads. MLA's is on the query latent, and without sequence
parallelism every rank already holds its whole gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..source import MLA, upstream
from ..temporary import temporarily

_FINALIZE = "megatron.core.distributed.finalize_model_grads"
_ALL_REDUCE = "_allreduce_layernorm_grads"  # From 0.13 an alias, whose other name follows it.


def _all_reduce(
    stock: Callable[..., None], model: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    split = config.tensor_model_parallel_size > 1 and not config.sequence_parallel
    if not (split and config.multi_latent_attention) or _has_head_norms(model):
        return stock(model, config, *args, **kwargs)
    with temporarily(config, qk_layernorm=False):
        return stock(model, config, *args, **kwargs)


def _has_head_norms(chunks: Any) -> bool:
    return any("k_layernorm" in name for x in chunks for name, _ in x.named_parameters())


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module, _ALL_REDUCE, _all_reduce)


PATCHES = (
    Patch(
        name="mla_query_norm_tp",
        kind="fix",
        target=_FINALIZE,
        gate=Gate(">=0.12", lambda module: hasattr(module, _ALL_REDUCE)),
        reason="Without sequence parallelism, the query norm's gradient silently grows with TP.",
        install=_install,
        upstream=upstream("0.21.0", _FINALIZE),
        needs=("tensor parallelism without sequence parallelism",),
        layer=f"{MLA}:MLASelfAttention",
    ),
)
