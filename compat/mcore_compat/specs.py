"""Transformer configs and layer specs, with Transformer Engine or without."""

from __future__ import annotations

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from .fp8 import check_fp8
from .gdn.layout import OLD_VARIANT, gdn_class, gdn_variant
from .norms import replace_norms
from .parallel import process_groups
from .versions import has_te, mcore_in, mcore_version

_OLD_NAMES = {"original_max_position_embeddings": "max_position_embeddings"}
# Fields of 0.19 that DSA layers follow on older releases too. There, the first stays None unless it
# is given, because any other value asks mcore's own spec for the published indexer.
_INDEXER_FIELDS = {
    "dsa_indexer_rope_interleaved": None,
    "dsa_indexer_rotate_activation": True,
    "dsa_indexer_k_norm_epsilon": None,
}
_FIRST_RELEASES = {
    "dsa_indexer_topk": ("DSA", "0.16"),
    "dsa_indexer_topk_freq": ("DSA with shared indices", "0.19"),
}


def transformer_config(
    *, dtype: torch.dtype, use_te: bool | None = None, **fields: Any
) -> TransformerConfig:
    """A config for the current parallel layout, from fields named as in the newest release.

    `multi_latent_attention=True` gives an `MLATransformerConfig`. `use_te` defaults to whether
    Transformer Engine is installed. Packs of any length pass between pipeline stages.
    """
    if use_te is None:
        use_te = has_te()
    elif use_te and not has_te():
        raise ImportError("Transformer Engine was asked for, but is not installed.")
    groups = process_groups()
    kind = MLATransformerConfig if fields.get("multi_latent_attention") else TransformerConfig
    known = {field.name for field in dataclasses.fields(kind)}
    fields = {
        name if name in known else _OLD_NAMES.get(name, name): value
        for name, value in fields.items()
    }
    if variant := gdn_variant(SimpleNamespace(**fields)):
        fields["experimental_attention_variant"] = _spelling(variant)
    split = fields.pop("linear_decoupled_in_proj", False)
    for name, (feature, release) in _FIRST_RELEASES.items():
        if name in fields.keys() - known:
            raise _too_old(feature, release)
    backported = {x: fields.pop(x, _INDEXER_FIELDS[x]) for x in _INDEXER_FIELDS.keys() - known}
    if unknown := sorted(fields.keys() - known):
        raise ValueError(f"{kind.__name__} of megatron-core {mcore_version()} has no {unknown}.")
    te_experts = use_te and bool(fields.get("num_moe_experts"))
    te_gqa = use_te and kind is TransformerConfig
    defaults = {
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "tensor_model_parallel_size": groups.tp.size(),
        "pipeline_model_parallel_size": groups.pp.size(),
        "context_parallel_size": groups.cp.size(),
        "expert_model_parallel_size": groups.ep.size(),
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": te_experts,
        # Old releases look for these two where newer Transformer Engine no longer has them.
        "moe_permute_fusion": te_experts and moe_utils.fused_permute_with_probs is not None,
        "apply_rope_fusion": te_gqa and rope_utils.fused_apply_rotary_pos_emb_thd is not None,
    }
    if groups.cp.size() > 1 and fields.get("experimental_attention_variant") == "dsa":
        defaults["cp_comm_type"] = "allgather"
    if dtype == torch.float32 and "dsa_indexer_weights_proj_output_dtype" in known:
        defaults["dsa_indexer_weights_proj_output_dtype"] = "fp32"  # It would round to bf16.
        defaults["dsa_indexer_weights_proj_use_quantization"] = False
    _check_layout(defaults | fields)
    config = kind(**defaults | fields)
    if is_sparse(config):
        vars(config).update(backported)
    if variant or split:
        config.linear_decoupled_in_proj = split
    if config.fp8:
        check_fp8(config, use_te)
    # A field only in newer releases; `block_spec` reads it on all.
    config.transformer_impl = "transformer_engine" if use_te else "local"
    return config


def _check_layout(fields: dict[str, Any]) -> None:
    """Older releases refuse these too, but do not say which one would do."""
    variant = SimpleNamespace(**fields)
    by_context, groups = fields["context_parallel_size"] > 1, fields.get("num_query_groups")
    sharing = groups and groups < fields["tensor_model_parallel_size"]
    wanted = {
        ("DSA under context parallelism", "0.19"): by_context and is_sparse(variant),
        ("GDN under context parallelism", "0.18"): by_context and gdn_variant(variant),
        ("Gated attention over more tensor ranks than key-value heads", "0.17"): (
            sharing and fields.get("attention_output_gate")
        ),
        ("Attention over more tensor ranks than key-value heads", "0.16"): sharing,
    }
    for (feature, release), is_wanted in wanted.items():
        if is_wanted and not mcore_in(f">={release}"):
            raise _too_old(feature, release)


def _too_old(feature: str, release: str) -> ValueError:
    return ValueError(f"{feature} needs megatron-core {release} or later, not {mcore_version()}.")


def _spelling(variant: str) -> str:
    """The installed release's name for a GDN variant."""
    gdn_class(variant)  # Raises where the release lacks it.
    allowed = str(TransformerConfig.__annotations__["experimental_attention_variant"])
    return variant if repr(variant) in allowed else OLD_VARIANT


def is_sparse(config: TransformerConfig) -> bool:
    """Whether the layers are DeepSeek sparse attention (DSA)."""
    return getattr(config, "experimental_attention_variant", None) == "dsa"


def without_query_norm(submodules: Any) -> dict[str, Any]:
    """An MLA spec's own classes, as `_resolve_qk_norm_config` returns them."""
    return vars(submodules) | {"q_layernorm": IdentityOp}


class DirectQueryMLA(MLASelfAttention):
    """MLA with no query LoRA rank, and so no query norm, as DeepSeek defines it.

    From 0.19, `qk_layernorm` puts a norm in front of `linear_q_proj` whatever the spec says.
    """

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        return without_query_norm(submodules)


def block_spec(config: TransformerConfig) -> TransformerBlockSubmodules:
    """This pipeline stage's layers (dense or MoE; GQA, MLA, DSA or GDN) for a config of ours."""
    plain = copy.copy(config)
    if is_sparse(config) or gdn_variant(config):
        plain.experimental_attention_variant = None
    spec = get_gpt_decoder_block_spec(
        plain,
        use_transformer_engine=config.transformer_impl == "transformer_engine",
        normalization=config.normalization,
    )
    if config.transformer_impl == "local":
        if config.layernorm_zero_centered_gamma or config.sequence_parallel:
            for layer in spec.layer_specs:
                replace_norms(layer)
        # Older releases choose the final norm before they look at `normalization`.
        spec.layer_norm = spec.layer_specs[0].submodules.input_layernorm
    if config.multi_latent_attention and config.q_lora_rank is None:
        for layer in spec.layer_specs:
            layer.submodules.self_attention.module = DirectQueryMLA
    if is_sparse(config):
        from .dsa import sparse_attention_spec

        attention = sparse_attention_spec(spec.layer_specs[0].submodules.self_attention, config)
        for layer in spec.layer_specs:
            layer.submodules.self_attention = attention
    if gdn_variant(config):
        from .gdn.spec import with_gdn_layers

        spec.layer_specs = with_gdn_layers(spec.layer_specs, config)
    return spec
