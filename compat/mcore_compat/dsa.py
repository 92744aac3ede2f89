"""DeepSeek sparse attention (DSA) as the newest release defines it, on all that have the layer."""

from __future__ import annotations

import copy
import dataclasses
from functools import partial
from typing import Any

import torch
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.spec_utils import ModuleSpec

from .local_backend import backend_of
from .probes import takes


def _apply_leading_rope(
    indexer: Any, x: torch.Tensor, angles: torch.Tensor, mscale: float
) -> torch.Tensor:
    config = copy.copy(indexer.config)  # mcore's RoPE takes adjacent pairs if it sees MLA.
    config.multi_latent_attention = bool(config.dsa_indexer_rope_interleaved)
    width, group = indexer.qk_pos_emb_head_dim, indexer.pg_collection.cp
    rotated = rope_utils.apply_rotary_pos_emb(
        x[..., :width], angles, config, mscale=mscale, cp_group=group
    )
    return torch.cat([rotated, x[..., width:]], dim=-1)


def rotate_leading_channels(indexer: Any) -> None:
    """Make an indexer of 0.16 to 0.18 the published one, which mcore has from 0.19.

    Theirs rotates the end of each head, always in pairs, and shares the model's epsilon.
    """
    indexer._apply_rope = partial(_apply_leading_rope, indexer)
    if eps := getattr(indexer.config, "dsa_indexer_k_norm_epsilon", None):
        indexer.k_norm.eps = eps


class LeadingRopeIndexer(dsa.DSAIndexer):
    """The published indexer, for the releases before 0.19."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        rotate_leading_channels(self)


class Indexer(dsa.DSAIndexer):
    """From 0.20, mcore would let Transformer Engine round an fp32 model's head weights to TF32."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.config.params_dtype == torch.float32:
            self._weights_proj_te_gemm_supported = False


def sparse_attention_spec(mla: ModuleSpec, config: Any) -> ModuleSpec:
    """Turn the spec of an MLA layer into that of a DSA layer."""
    backend = backend_of(config)
    host, indexer = mla.module, LeadingRopeIndexer
    if takes(dsa.DSAttention.forward, "up_v_weight"):
        from megatron.core.transformer.experimental_attention_variant import absorbed_mla

        host, indexer = absorbed_mla.AbsorbedMLASelfAttention, Indexer
    projections = dict.fromkeys(
        ["linear_wq_b", "linear_wk", "linear_weights_proj"], backend.linear()
    )
    parts = dsa.DSAIndexerSubmodules(k_norm=backend.layer_norm(for_qk=True), **projections)
    core = dsa.DSAttentionSubmodules(ModuleSpec(indexer, submodules=parts))
    changes: dict[str, Any] = {"core_attention": ModuleSpec(dsa.DSAttention, submodules=core)}
    if config.qk_layernorm:  # The indexer reads the query latent after its norm, so none is fused.
        norm = backend.layer_norm(rms_norm=config.normalization == "RMSNorm", for_qk=True)
        linear = backend.column_parallel_linear()
        changes |= {"q_layernorm": norm, "linear_q_up_proj": linear}
        changes |= {"kv_layernorm": norm, "linear_kv_up_proj": linear}
    submodules = dataclasses.replace(mla.submodules, **changes)
    return dataclasses.replace(mla, module=host, submodules=submodules)
