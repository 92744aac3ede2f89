"""From 0.19, `qk_layernorm` asks for a query norm even in MLA without a query LoRA rank.

The local spec then cannot be built. Transformer Engine's gets a norm in front of `linear_q_proj`,
which no published model has, and which weights that were trained with it depend on.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from ...engine import Edits, Gate, Patch
from ..arguments import Call
from ..callers import is_bridged
from ..source import MLA, upstream

_RESOLVER = "_resolve_qk_norm_config"
_SERIALIZATION = "megatron.core.dist_checkpointing.serialization"
_PROJECTION, _NORM = "linear_q_proj.weight", "linear_q_proj.layer_norm_weight"


def _resolve_local(stock: Callable[..., Any], self: Any, submodules: Any) -> Any:
    from megatron.core.transformer.identity_op import IdentityOp

    from mcore_compat.specs import without_query_norm

    if self.config.q_lora_rank is None and submodules.q_layernorm not in (None, IdentityOp):
        return without_query_norm(submodules)
    return stock(self, submodules)


def _resolve_bridged(stock: Callable[..., Any], self: Any, submodules: Any) -> Any:
    """A bridge's model keeps the projection that its spec names, as it did before 0.19."""
    classes = stock(self, submodules)
    if self.config.q_lora_rank is None and submodules.linear_q_proj and is_bridged(self.config):
        return classes | {"linear_q_proj": submodules.linear_q_proj}
    return classes


def _load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """mcore passes over the tensors of a checkpoint that the model does not ask for."""
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    call = Call(stock, *args, **kwargs)
    entries = nested_values(call["sharded_state_dict"])
    wanted = {entry.key for entry in entries if isinstance(entry, ShardedTensor)}
    norms = {x.removesuffix(_PROJECTION) + _NORM for x in wanted if x.endswith(_PROJECTION)}
    if (unasked := norms - wanted) and _holds_trained_norm(call["checkpoint_dir"], unasked):
        raise ValueError(
            f"{call['checkpoint_dir']} was trained with a norm in front of MLA's linear_q_proj, "
            "which this model, like the published one, does not have. To go on with that norm, "
            "set MCORE_PATCHES_SKIP=mla_bridged_query and use the code that saved the checkpoint."
        )
    return call.run()


def _holds_trained_norm(folder: Any, keys: set[str]) -> bool:
    """A bridge's conversion leaves the norm at its initial value, beside the published weights."""
    import torch
    from torch.distributed import checkpoint

    stored = import_module(_SERIALIZATION).load_tensors_metadata(folder)
    norms = {key: torch.empty(stored[key].global_shape) for key in keys & stored.keys()}
    if norms:
        checkpoint.load(norms, checkpoint_id=folder, no_dist=True)
    return any(norm.ne(1).any() for norm in norms.values())


def _around_resolver(around: Callable[..., Any]) -> Callable[[ModuleType, Edits], None]:
    return lambda module, edits: edits.wrap(module.MLASelfAttention, _RESOLVER, around)


_GATE = Gate(">=0.19", lambda module: hasattr(module.MLASelfAttention, _RESOLVER))

PATCHES = (
    Patch(
        name="mla_direct_query",
        kind="fix",
        target=MLA,
        gate=_GATE,
        reason="The local MLA spec with qk_layernorm and no query LoRA rank cannot be built.",
        install=_around_resolver(_resolve_local),
        upstream=upstream("0.19.0", MLA),
        layer="MLASelfAttention",
    ),
    Patch(
        name="mla_bridged_query",
        kind="fix",
        target=MLA,
        gate=_GATE,
        reason="A published model with no query LoRA rank silently gets an extra query norm.",
        install=_around_resolver(_resolve_bridged),
        upstream=upstream("0.19.0", MLA),
        layer="MLASelfAttention",
    ),
    Patch(
        name="mla_trained_query_norm",
        kind="fix",
        target=_SERIALIZATION,
        gate=Gate(">=0.19"),
        reason="Loading into a model without the extra query norm silently drops a trained one.",
        install=lambda module, edits: edits.wrap(module, "load", _load),
        upstream=upstream("0.19.0", _SERIALIZATION),
        layer=f"{MLA}:MLASelfAttention",
    ),
)
