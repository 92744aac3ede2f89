"""Before 0.19, DSA's core knows no packs, and builds a tokens-by-tokens mask in its first lines.

So causal calls go around it, through the same indexer layers and the same loss bookkeeping. An
indexer of the caller's own, such as mcore-bridge's, is always called through its own methods.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mcore_compat.probes import takes

from ...engine import Edits, Gate, Patch
from ..callers import overrides
from ..source import DSA, upstream

if TYPE_CHECKING:
    from mcore_compat.kernels.dsa.selection import Index


def has_old_core(module: ModuleType) -> bool:
    return not takes(module.DSAttention.forward, "up_v_weight")


def has_own_indexer(core: Any) -> bool:
    """Whether the caller has replaced a part of the indexer that `_index` would go around."""
    methods = "forward_before_topk", "forward_with_scores", "_compute_index_scores"
    is_mcores = isinstance(core.indexer, sys.modules[DSA].DSAIndexer)
    return not is_mcores or overrides(core.indexer, *methods)


def _pack(params: Any) -> Any:
    """mcore-bridge passes `(params, rotary_pos_emb)`, for its own indexer to take apart."""
    return params[0] if isinstance(params, tuple) else params


def _own_index(indexer: Any, x: Any, qr: Any, params: Any) -> Index:
    from mcore_compat.kernels.dsa.selection import Index
    from mcore_compat.rows import to_rows

    query, key, weights = indexer.forward_before_topk(x.detach(), qr.detach(), params)
    return Index(to_rows(query), to_rows(weights), to_rows(key))


def _index(indexer: Any, x: Any, qr: Any, positions: Any, length: int) -> Index:
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    from mcore_compat.kernels.dsa.selection import Index
    from mcore_compat.rows import to_rows

    config, group = indexer.config, indexer.pg_collection.tp
    x, qr = x.detach(), qr.detach().reshape(*x.shape[:2], -1)
    if config.sequence_parallel and group.size() > 1:
        x, qr = (gather_from_sequence_parallel_region(t, group=group) for t in (x, qr))
    x, qr = to_rows(x)[:, None], to_rows(qr)[:, None]
    table = indexer.rotary_pos_emb(length)
    table, factor = table if isinstance(table, tuple) else (table, 1.0)
    angles = table[positions.clamp(max=length - 1)]  # Only padding lies beyond.

    def heads(projected: Any) -> Any:
        turned = indexer._apply_rope(
            projected.unflatten(2, (-1, indexer.index_head_dim)), angles, factor
        )
        if getattr(config, "dsa_indexer_rotate_activation", True):
            turned = sys.modules[DSA].rotate_activation(turned)
        return turned.squeeze(1)

    weights = indexer.linear_weights_proj(x)[0].squeeze(1)
    return Index(
        heads(indexer.linear_wq_b(qr)[0]),
        weights * indexer.index_n_heads**-0.5 * indexer.softmax_scale,
        heads(indexer.k_norm(indexer.linear_wk(x)[0])).squeeze(1),
    )


def _attend(self: Any, query: Any, key: Any, value: Any, x: Any, qr: Any, params: Any) -> Any:
    import torch

    from mcore_compat.kernels.dsa.attention import sparse_attention
    from mcore_compat.kernels.dsa.loss import Teacher, indexer_loss
    from mcore_compat.kernels.dsa.selection import select_keys
    from mcore_compat.kernels.dsa.spans import Spans
    from mcore_compat.rows import Rows, real_tokens

    dsa, config, indexer = sys.modules[DSA], self.config, self.indexer
    rows, scale = Rows(query, _pack(params)), self.softmax_scale
    query, key = rows.of(query), rows.of(key)
    training = self.training and torch.is_grad_enabled()
    teaches = training and config.dsa_indexer_loss_coeff > 0
    plain = value is not None and rows.longest <= indexer.index_topk
    if teaches or not plain:
        spans = Spans.causal(rows.boundaries, rows.tokens)
        with torch.set_grad_enabled(teaches):
            if has_own_indexer(self):
                index = _own_index(indexer, x, qr, params)
            else:
                index = _index(indexer, x, qr, spans.ends - spans.starts - 1, rows.longest)
    selection = None if plain else select_keys(index, spans, indexer.index_topk)
    if selection is None:
        output = rows.output(rows.attend(query, key, value, scale=scale))
    else:
        value = config.kv_lora_rank if value is None else rows.of(value)
        output = rows.output(sparse_attention(query, key, value, selection, scale))

    if teaches:
        loss = config.dsa_indexer_loss_coeff * indexer_loss(
            *(index, Teacher(query.detach(), key.detach(), scale, indexer.pg_collection.tp), spans),
            selection if config.dsa_indexer_use_sparse_loss else None,
            real_tokens(_pack(params), rows.tokens),
            summed=config.calculate_per_token_loss,
        )
        dsa.DSAIndexerLossLoggingHelper.save_loss_to_tracker(
            loss, self.layer_number, config.num_layers
        )
    elif training and (unfrozen := [p for p in indexer.parameters() if p.requires_grad]):
        # An overlapped gradient reduction waits for every parameter's gradient.
        loss = torch.cat([p.view(-1)[:0] for p in unfrozen]).sum()
    else:
        return output
    return dsa.DSAIndexerLossAutoScaler.apply(output, loss)


def _forward(
    stock: Callable[..., Any],
    self: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    x: Any,
    qr: Any,
    attn_mask_type: Any = None,
    attention_bias: Any = None,
    packed_seq_params: Any = None,
) -> Any:
    from mcore_compat.rows import is_packed

    self.config.dsa_indexer_loss_coeff = self.config.dsa_indexer_loss_coeff or 0.0
    causal = getattr(attn_mask_type, "name", None) == "causal" and len(query) == len(key)
    packed, own_indexer = is_packed(_pack(packed_seq_params)), has_own_indexer(self)
    if self.config.context_parallel_size > 1 or (not packed and (own_indexer or not causal)):
        options = attn_mask_type, attention_bias, packed_seq_params
        return stock(self, query, key, value, attention_mask, x, qr, *options)
    if not causal:
        raise NotImplementedError("Packed DSA needs attn_mask_type=AttnMaskType.causal.")
    if own_indexer and not overrides(self.indexer, "forward_before_topk"):
        raise NotImplementedError(
            f"{type(self.indexer).__name__} chooses keys in its own way, which needs unpacked "
            "input, or megatron-core 0.19 or later."
        )
    output = _attend(self, query, key, value, x, qr, packed_seq_params)
    return output.squeeze(1) if query.dim() == 3 else output


def _has_stock_old_core(module: ModuleType) -> bool:
    return has_old_core(module) and not overrides(module.DSAttention, "forward")


def _install(module: ModuleType, edits: Edits) -> None:
    edits.wrap(module.DSAttention, "forward", _forward)


PATCHES = (
    Patch(
        name="dsa_core",
        kind="fix",
        target=DSA,
        gate=Gate(">=0.16,<0.19", _has_stock_old_core),
        reason="DSA fails on packs and on an unset loss coefficient, and takes quadratic memory.",
        install=_install,
        upstream=upstream("0.18.2", DSA),
        layer="DSAttention",
    ),
)
