"""The learner's pass through a layer, in few launches and with each prompt run once.

It reads the mcore layer's own weights. Anything but a pack with a `Sharing` takes mcore's forward.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from mcore_compat import named_weights
from mcore_compat.kernels.add_norm import add_norm
from mcore_compat.kernels.flash import CausalAttention
from mcore_compat.kernels.gated_linear import gated_linear
from mcore_compat.kernels.hardware import takes_large_tiles
from mcore_compat.kernels.heads import split_heads
from mcore_compat.kernels.rope import rope
from mcore_compat.kernels.varlen import varlen_attention

from .names import within
from .sharing import Sharing

# Transformer Engine's attention is the faster on packs that are this long, and mostly unshared.
_LONG, _MOSTLY = 2048, 0.8
# Starts of the names of config fields that leave a layer's function as it is.
_HARMLESS = ("recompute_", "num_layers_in_", "use_te", "fused_layers")


def can_fuse(config: Any, overrides: Mapping[str, Any]) -> bool:
    whole = config.tensor_model_parallel_size == config.context_parallel_size == 1
    unchanged = all(name.startswith(_HARMLESS) for name in overrides)
    return whole and unchanged and overrides.get("fused_layers", True)


def _is_plain(config: Any) -> bool:
    return not getattr(config, "experimental_attention_variant", None)


def never_spreads(model: Any) -> bool:
    """Whether a shared prompt takes memory only once, in attention too."""
    return (
        model.is_fused and _is_plain(model.config) and takes_large_tiles(next(model.parameters()))
    )


def fuse(model: Any, layer: Any) -> None:
    layer.forward = _Forward(model, layer)


class _Forward:
    def __init__(self, model: Any, layer: Any) -> None:
        self.model, self.layer, self.config = model, layer, layer.config
        self.stock: Callable[..., Any] = layer.forward
        self.weights = named_weights(layer)
        self.of_attention = within(self.weights, "self_attention")
        self.eps = self.config.layernorm_epsilon

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (sharing := getattr(kwargs.get("packed_seq_params"), "sharing", None)) is None:
            return self.stock(*args, **kwargs)
        w, x = self.weights, (args[0] if args else kwargs["hidden_states"]).squeeze(1)
        norm = self.eps, self.config.layernorm_zero_centered_gamma
        latent = self.config.multi_latent_attention
        if _is_plain(self.config) and not (latent and self._prefers_te(sharing)):
            x, normed = add_norm(x, None, w["input_layernorm.weight"], *norm)
            heads = (self._mla if latent else self._gqa)(normed, sharing)
            attended = F.linear(heads.flatten(1), self.of_attention["linear_proj.weight"])
        else:
            attended = self._mcores(x, sharing)
        x, normed = add_norm(x, attended, w["pre_mlp_layernorm.weight"], *norm)
        if "mlp.router.weight" in w:
            return x[:, None] + self.layer.mlp(normed[:, None])[0], None
        up = F.linear(normed, w["mlp.linear_fc1.weight"])
        return gated_linear(up, w["mlp.linear_fc2.weight"], x)[:, None], None

    def _prefers_te(self, sharing: Sharing) -> bool:
        long, unshared = (
            sharing.whole.max_seqlen_q > _LONG,
            len(sharing.kept) / len(sharing.sources),
        )
        return long and unshared > _MOSTLY and self.config.transformer_impl != "local"

    def _gqa(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        w, config = self.of_attention, self.config
        qkv = F.linear(x, w["linear_qkv.weight"], w.get("linear_qkv.bias"))
        qkv = qkv.view(len(x), config.num_query_groups, -1, config.kv_channels)
        norms = w.get("q_layernorm.weight"), w.get("k_layernorm.weight")
        heads = split_heads(qkv, *norms, self.eps, sharing.turns)
        if self._prefers_te(sharing):
            attention = self.layer.self_attention
            options = {
                "attn_mask_type": attention.attn_mask_type,
                "packed_seq_params": sharing.whole,
            }
            return sharing.narrow(
                attention.core_attention(*map(sharing.spread, heads), None, **options)
            )
        return _attend(heads, sharing, config.softmax_scale or config.kv_channels**-0.5)

    def _mla(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        w, config = self.of_attention, self.config
        heads, plain = (config.num_attention_heads, -1), config.qk_head_dim
        turn = partial(rope, angles=sharing.angles, pairs=True, scale=self.model.rope_factor)

        def expand(latent: torch.Tensor, name: str) -> torch.Tensor:
            norm = w[f"{name}_layernorm.weight"]
            latent = F.rms_norm(latent, norm.shape, norm, self.model.latent_norm_eps)
            return F.linear(latent, w[f"linear_{name}_up_proj.weight"])

        if "linear_q_proj.weight" in w:
            query = F.linear(x, w["linear_q_proj.weight"])
        else:
            query = expand(F.linear(x, w["linear_q_down_proj.weight"]), "q")
        query, tails = query.unflatten(1, heads).split([plain, config.qk_pos_emb_head_dim], dim=2)
        compressed = F.linear(x, w["linear_kv_down_proj.weight"])
        latent, tail = compressed.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], dim=1)
        key, value = expand(latent, "kv").unflatten(1, heads).split([plain, config.v_head_dim], 2)
        query = torch.cat([query, turn(tails[:, None]).squeeze(1)], dim=2)
        key = torch.cat([key, turn(tail[:, None, None]).squeeze(1).expand_as(tails)], dim=2)
        return _attend((query, key, value), sharing, self.layer.self_attention.softmax_scale)

    def _mcores(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        """The layer's own attention, on whole sequences. Only the MLP then shares a prompt."""
        rotary, whole = self.model.rotary_pos_emb, sharing.whole
        attended, _ = self.layer.self_attention(
            self.layer.input_layernorm(sharing.spread(x)[:, None]),
            attention_mask=None,
            rotary_pos_emb=None
            if self.config.multi_latent_attention
            else rotary(whole.max_seqlen_q),
            packed_seq_params=whole,
        )
        return sharing.narrow(attended.squeeze(1))


def _attend(heads: tuple[torch.Tensor, ...], sharing: Sharing, scale: float) -> torch.Tensor:
    if takes_large_tiles(heads[0]):
        return CausalAttention.apply(*heads, sharing.segments, scale)
    query, key, value = map(sharing.spread, heads)
    bounds = sharing.whole.cu_seqlens_q, sharing.whole.max_seqlen_q
    return sharing.narrow(varlen_attention(query, key, value, *bounds, scale=scale))
