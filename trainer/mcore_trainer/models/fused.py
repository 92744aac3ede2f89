"""The learner's pass through a plain GQA layer, in few launches and with each prompt run once.

It reads the mcore layer's own weights. Anything but a pack with a `Sharing` takes mcore's forward.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from mcore_compat import Pack, named_weights
from mcore_compat.kernels.gated_linear import gated_linear
from mcore_compat.kernels.heads import Copies, split_heads
from mcore_compat.kernels.varlen import flash_attention, flash_fits

from ..spans import spans

_LONG = 2048  # Beyond it, Transformer Engine's kernels gain more than their launches cost.
# Starts of the names of config fields that leave a layer's function as it is.
_HARMLESS = ("recompute_", "num_layers_in_", "use_te", "fused_layers")


@dataclass(frozen=True)
class Sharing:
    """How a pack that lacks repeated prompts stands for the `whole` one."""

    whole: Any
    """The `PackedSeqParams` of that."""
    kept: torch.Tensor
    """Its rows that the pack has."""
    copies: Copies
    turns: torch.Tensor

    @classmethod
    def of(cls, model: Any, lengths: torch.Tensor, shared: torch.Tensor) -> Sharing:
        """Sequence i takes its first `shared[i]` tokens from the last one that takes none."""
        starts, own = lengths.cumsum(0) - lengths, lengths - shared
        kept, own_starts = spans(starts + shared, own), own.cumsum(0) - own
        leader_starts = own_starts.where(shared == 0, 0).cummax(0).values
        pieces = [
            torch.stack(x, dim=1).flatten() for x in ((leader_starts, own_starts), (shared, own))
        ]
        whole = Pack.of(sources := spans(*pieces), lengths.tolist(), model.device)
        kept = kept.to(model.device)
        angles = model.rotary_pos_emb.angles(whole.positions[kept])
        turns = torch.cat([angles.cos(), angles.sin()], dim=1)
        return cls(whole.params, kept, Copies.of(sources, model.device), turns)


def can_fuse(config: Any, overrides: Mapping[str, Any]) -> bool:
    whole = config.tensor_model_parallel_size == config.context_parallel_size == 1
    variant = getattr(config, "experimental_attention_variant", None)
    plain = not config.multi_latent_attention and not variant
    unchanged = all(name.startswith(_HARMLESS) for name in overrides)
    return whole and plain and unchanged and overrides.get("fused_layers", True)


def fuse(layer: Any) -> None:
    layer.forward = partial(_forward, layer, layer.forward, named_weights(layer))


def _forward(
    layer: Any, stock: Callable[..., Any], w: dict[str, torch.Tensor], *args: Any, **kwargs: Any
) -> Any:
    params = kwargs.get("packed_seq_params")
    if (sharing := getattr(params, "sharing", None)) is None:
        return stock(*args, **kwargs)
    config, x = layer.config, (args[0] if args else kwargs["hidden_states"]).squeeze(1)
    eps, width = config.layernorm_epsilon, x.shape[1:]
    qkv = F.linear(
        F.rms_norm(x, width, w["input_layernorm.weight"], eps),
        w["self_attention.linear_qkv.weight"],
        w.get("self_attention.linear_qkv.bias"),
    ).view(len(x), config.num_query_groups, -1, config.kv_channels)
    norms = w.get("self_attention.q_layernorm.weight"), w.get("self_attention.k_layernorm.weight")
    heads = split_heads(qkv, *norms, eps, sharing.turns, sharing.copies)
    x = torch.addmm(
        x, _attend(layer, heads, params, sharing), w["self_attention.linear_proj.weight"].T
    )
    normed = F.rms_norm(x, width, w["pre_mlp_layernorm.weight"], eps)
    if "mlp.router.weight" in w:
        return x[:, None] + layer.mlp(normed[:, None])[0], None
    up = F.linear(normed, w["mlp.linear_fc1.weight"])
    return gated_linear(up, w["mlp.linear_fc2.weight"], x)[:, None], None


def _attend(
    layer: Any, heads: tuple[torch.Tensor, ...], params: Any, sharing: Sharing
) -> torch.Tensor:
    config, (query, key, value), whole = layer.config, heads, sharing.whole
    prefers_te = config.transformer_impl != "local" and whole.max_seqlen_q > _LONG
    if flash_fits(query, value) and not prefers_te:
        scale = config.softmax_scale or config.kv_channels**-0.5
        queries, keys = ((x.cu_seqlens_q, x.max_seqlen_q) for x in (params, whole))
        return flash_attention(query, key, value, queries, keys, scale).flatten(1)
    attention, repeats = layer.self_attention, len(query) < len(key)
    query = query.index_select(0, sharing.copies.sources) if repeats else query
    options = {"attn_mask_type": attention.attn_mask_type, "packed_seq_params": whole}
    output = attention.core_attention(query, key, value, None, **options).flatten(1)
    return output.index_select(0, sharing.kept) if repeats else output
