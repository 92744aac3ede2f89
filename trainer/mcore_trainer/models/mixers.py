"""Each kind of attention in a fused layer: from a pack's normalised rows to the block's output."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from mcore_compat import gdn_attribute
from mcore_compat.fla import fla_function
from mcore_compat.kernels.add_norm import add_norm
from mcore_compat.kernels.flash import CausalAttention
from mcore_compat.kernels.gdn.stand_ins import portable
from mcore_compat.kernels.hardware import flash_serves
from mcore_compat.kernels.heads import split_heads
from mcore_compat.kernels.rope import rope
from mcore_compat.kernels.varlen import varlen_attention

from .names import Weights
from .sharing import Sharing


def _attend(heads: tuple[torch.Tensor, ...], sharing: Sharing, scale: float) -> torch.Tensor:
    if flash_serves(heads[0].device, heads[0].dtype):
        return CausalAttention.apply(*heads, sharing.segments, scale)
    query, key, value = map(sharing.spread, heads)
    bounds = sharing.whole.cu_seqlens_q, sharing.whole.max_seqlen_q
    return sharing.narrow(varlen_attention(query, key, value, *bounds, scale=scale))


class GQA:
    def __init__(self, weights: Weights, module: Any) -> None:
        self.weights, self.module = weights, module

    def __call__(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        w, module, config = self.weights, self.module, self.module.config
        qkv = F.linear(x, w["linear_qkv.weight"], w.get("linear_qkv.bias"))
        qkv = qkv.view(len(x), config.num_query_groups, -1, config.kv_channels)
        norms = w.get("q_layernorm.weight"), w.get("k_layernorm.weight")
        heads = split_heads(qkv, *norms, config.layernorm_epsilon, sharing.turns)
        if sharing.suits_te:
            options = {"attn_mask_type": module.attn_mask_type, "packed_seq_params": sharing.whole}
            output = module.core_attention(*(y.contiguous() for y in heads), None, **options)
        else:
            output = _attend(heads, sharing, config.softmax_scale or config.kv_channels**-0.5)
        return F.linear(output.flatten(1), w["linear_proj.weight"])


class GatedGQA:
    """The hybrids' attention: zero-centred norms, RoPE on part of a head, and an output gate."""

    def __init__(self, weights: Weights, config: Any, rope_factor: float) -> None:
        self.weights, self.config, self.rope_factor = weights, config, rope_factor

    def __call__(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        w, config, width = self.weights, self.config, self.config.kv_channels
        groups, turned = config.num_query_groups, sharing.angles.shape[1]
        queries = config.num_attention_heads // groups

        def place(heads: torch.Tensor, name: str) -> torch.Tensor:
            norm = w[f"{name}_layernorm.weight"]
            _, rows = add_norm(heads.reshape(-1, width), None, norm, config.layernorm_epsilon, True)
            lead, rest = rows.view(len(x), 1, -1, width).split([turned, width - turned], dim=3)
            lead = rope(lead, sharing.angles, False, self.rope_factor)
            return torch.cat([lead, rest], dim=3).squeeze(1)

        fused = F.linear(x, w["linear_qkv.weight"]).view(len(x), groups, -1, width)
        query, gate, key, value = fused.split([queries, queries, 1, 1], dim=2)
        heads = place(query, "q"), place(key, "k"), value.squeeze(2)
        output = _attend(heads, sharing, config.softmax_scale or width**-0.5)
        return F.linear(
            (output.reshape(gate.shape) * gate.sigmoid()).flatten(1), w["linear_proj.weight"]
        )


class MLA:
    def __init__(self, weights: Weights, module: Any, eps: float, rope_factor: float) -> None:
        self.weights, self.module, self.eps, self.rope_factor = weights, module, eps, rope_factor

    def __call__(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        w, config = self.weights, self.module.config
        heads, plain = (config.num_attention_heads, -1), config.qk_head_dim
        turn = partial(rope, angles=sharing.angles, pairs=True, scale=self.rope_factor)
        if "linear_q_proj.weight" in w:
            query = F.linear(x, w["linear_q_proj.weight"])
        else:
            query = self._expand(F.linear(x, w["linear_q_down_proj.weight"]), "q")
        query, tails = query.unflatten(1, heads).split([plain, config.qk_pos_emb_head_dim], dim=2)
        compressed = F.linear(x, w["linear_kv_down_proj.weight"])
        latent, tail = compressed.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], dim=1)
        expanded = self._expand(latent, "kv").unflatten(1, heads)
        key, value = expanded.split([plain, config.v_head_dim], dim=2)
        query = torch.cat([query, turn(tails[:, None]).squeeze(1)], dim=2)
        key = torch.cat([key, turn(tail[:, None, None]).squeeze(1).expand_as(tails)], dim=2)
        output = _attend((query, key, value), sharing, self.module.softmax_scale)
        return F.linear(output.flatten(1), w["linear_proj.weight"])

    def _expand(self, latent: torch.Tensor, name: str) -> torch.Tensor:
        norm, up = (
            self.weights[x] for x in (f"{name}_layernorm.weight", f"linear_{name}_up_proj.weight")
        )
        return F.linear(F.rms_norm(latent, norm.shape, norm, self.eps), up)


class GDN:
    """Without the checks for which mcore's layer waits. The recurrence sees whole sequences."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self.weights, self.config = weights, config
        self.convolve = portable("causal_conv1d", fla_function("causal_conv1d"))
        self.gated_norm = portable("rms_norm_gated", fla_function("rms_norm_gated"))
        self.rule = gdn_attribute("chunk_gated_delta_rule")  # The patches choose a right kernel.

    def __call__(self, x: torch.Tensor, sharing: Sharing) -> torch.Tensor:
        w, config, boundaries = self.weights, self.config, sharing.whole.cu_seqlens_q
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
        to_qkv, to_gate, to_rates = w["in_proj.weight"].split(
            [2 * keys + values, values, 2 * heads]
        )
        whole, taps = sharing.spread(x)[None], w["conv1d.weight"].squeeze(1)
        qkv, _ = self.convolve(
            F.linear(whole, to_qkv), taps, activation="silu", cu_seqlens=boundaries
        )
        pieces = zip(qkv.split([keys, keys, values], 2), (key_heads, key_heads, heads), strict=True)
        query, key, value = (y.unflatten(2, (count, -1)) for y, count in pieces)
        if heads > key_heads:
            query, key = (y.repeat_interleave(heads // key_heads, dim=2) for y in (query, key))
        erase, rate = F.linear(whole, to_rates).chunk(2, dim=2)
        decay = -w["A_log"].exp() * F.softplus(rate + w["dt_bias"])
        options = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": boundaries}
        output, _ = self.rule(query, key, value, g=decay, beta=erase.sigmoid(), **options)
        output = sharing.narrow(output.squeeze(0))
        gate, norm = F.linear(x, to_gate).view_as(output), w["out_norm.weight"]
        output = self.gated_norm(output, gate, norm, None, eps=config.layernorm_epsilon)
        return F.linear(output.flatten(1), w["out_proj.weight"])
