"""Cheaper paths for short sequences. Up to top-k tokens, DSA is plain causal attention."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from mcore_compat.probes import takes

from ...engine import Gate, Patch
from ..callers import overrides
from ..source import ABSORBED, DSA, upstream
from ..temporary import temporarily
from .core import has_old_core

# Up to this many times top-k, computing every pair per head beats gathering the latent's rows.
_EXPAND_UP_TO = 3


def _is_short(core: Any, x: Any, params: Any, times_topk: int = 1) -> bool:
    from mcore_compat.rows import longest_sequence

    dsa, config = import_module(DSA), core.config
    length = len(x) * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    return (
        type(core) is dsa.DSAttention
        and longest_sequence(params, length) <= times_topk * core.index_topk
        and getattr(config, "dsa_indexer_kpool", 1) == 1
        and config.context_parallel_size == 1
        and getattr(params, "cp_group", None) is None
        and not dsa.dsa_kernels.use_fused_dsa_kernels(config)
    )


def _core(
    stock: Callable[..., Any], self: Any, query: Any, key: Any, value: Any, *args: Any, **kw: Any
) -> Any:
    from mcore_compat.rows import Rows

    params = kw.get("packed_seq_params")
    if (
        value is not None
        and "x" in kw
        and query.shape == key.shape
        and getattr(kw.get("attn_mask_type"), "name", None) == "causal"
        and not (self.training and self.config.dsa_indexer_loss_coeff)
        and _is_short(self, kw["x"], params)
    ):
        rows = Rows(query, params)
        if getattr(params, "cu_seqlens_q_padded", None) is not None:
            rows.boundaries = rows.boundaries.clone()
            rows.boundaries[-1].fill_(rows.tokens)  # mcore allows padding after the last boundary.
        return rows.output(rows.attend(query, key, value, scale=self.softmax_scale))
    return stock(self, query, key, value, *args, **kw)


def _absorbed(
    stock: Callable[..., Any], self: Any, hidden_states: Any, *args: Any, **kw: Any
) -> Any:
    """Give the core per-head keys and values, which cost a third of the latent's products."""
    import torch

    core, config = self.core_attention, self.config
    if (
        len(args) > 1
        or self.recompute_up_proj
        or overrides(self, "get_query_key_value_tensors", "_get_v_up_weight")
        or not _is_short(core, hidden_states, kw.get("packed_seq_params"), _EXPAND_UP_TO)
    ):
        return stock(self, hidden_states, *args, **kw)
    projected: list[Any] = []

    def expand(_: Any, tensors: tuple[Any, Any], options: dict[str, Any]) -> Any:
        (absorbed, latent), rank = tensors, config.kv_lora_rank
        query = projected.pop().unflatten(-1, (absorbed.shape[-2], -1))[..., : config.qk_head_dim]
        key, value = (
            torch.einsum("...r,hdr->...hd", latent[..., 0, :rank], up)
            for up in self._get_kv_up_weights()
        )
        query_tail = absorbed[..., rank:]
        key = torch.cat([key, latent[..., rank:].expand_as(query_tail)], dim=-1)
        changes = {"value": value, "up_v_weight": None}
        return (torch.cat([query, query_tail], dim=-1), key), options | changes

    projection = self.linear_q_proj if config.q_lora_rank is None else self.linear_q_up_proj
    with (
        projection.register_forward_hook(lambda _, __, output: projected.append(output[0])),
        core.register_forward_pre_hook(expand, with_kwargs=True),
        temporarily(self, checkpoint_core_attention=False),  # The hooks would miss a second pass.
    ):
        return stock(self, hidden_states, *args, **kw)


def passes_up_projection(module: ModuleType) -> bool:
    return takes(module.AbsorbedMLASelfAttention._checkpointed_attention_forward, "up_v_weight")


PATCHES = (
    Patch(
        name="dsa_short",
        kind="speed-up",
        target=DSA,
        gate=Gate(">=0.19", lambda module: not has_old_core(module)),
        reason="DSA scores and selects keys even where it will select them all.",
        install=lambda module, edits: edits.wrap(module.DSAttention, "forward", _core),
        upstream=upstream("0.19.0", DSA),
    ),
    Patch(
        name="dsa_short_expanded",
        kind="speed-up",
        target=ABSORBED,
        gate=Gate(">=0.19", passes_up_projection),
        reason="On short sequences, absorbed MLA's attention does three times the work needed.",
        install=lambda module, edits: edits.wrap(
            module.AbsorbedMLASelfAttention, "forward", _absorbed
        ),
        upstream=upstream("0.19.0", ABSORBED),
    ),
)
