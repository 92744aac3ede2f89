"""The rows of the support table."""

from __future__ import annotations

import re
from typing import NamedTuple


class Feature(NamedTuple):
    title: str
    fixes: str
    """The release counts as patched if the fault of one of these was shown."""
    proofs: tuple[str, ...]
    """Patterns of `file::test`. Any one proves the feature, if all the tests that it finds pass."""


def matching(proof: str, outcomes: dict[str, str]) -> dict[str, str]:
    return {test: outcome for test, outcome in outcomes.items() if re.match(proof, test)}


def _row(title: str, fixes: str, *proofs: str) -> Feature:
    return Feature(title, fixes, proofs)


_MLA = "test_mla::test_packs_equal_one_by_one_and_transformers"
_MLA_TE = "test_mla_te::test_gradients_are_within_one_percent"
_GDN = "test_gdn::test_packed_and_one_by_one_equal_the_oracle"
_GDN_KERNEL = "test_gdn_fla::test_gradients_are_within_one_percent"

FEATURES = (
    _row(
        "Packed MLA",
        "mla_packed_shape mla_packed_padding mla_value_unpadded",
        rf"{_MLA}.*-mla\]",
        f"{_MLA_TE}.*cudnn",
    ),
    _row("Packed MLA on flash-attn", "flash_padded_pack mla_value_flash", f"{_MLA_TE}.*flash"),
    _row(
        "MLA without query LoRA",
        "mla_direct_query mla_bridged_query mla_trained_query_norm",
        f"{_MLA}.*direct_query",
    ),
    _row(
        "MLA on two tensor or context ranks",
        "mla_rope_key_tp mla_query_norm_tp dsa_rope_key_tp mla_packed_cp local_attention_cp",
        "test_mla::test_two_ranks_equal_one",
    ),
    _row(
        "Packed DSA",
        "dsa_spec dsa_hadamard dsa_core dsa_recompute dsa_absorbed dsa_published dsa_head_weights",
        "test_dsa::test_packs_equal_mcores_own_core",
        "test_dsa::test_the_te_spec_takes_packs",
    ),
    _row(
        "DSA's indexer loss",
        "dsa_loss_scale dsa_loss_padding",
        "test_dsa::test_(the_indexer_learns|the_indexers_gradient|padding_does_not_train)",
    ),
    _row(
        "Packed GDN",
        "gdn_packed gdn_torch_packed",
        rf"{_GDN}\[qwen",
        r"test_gdn_fla::test_a_packed_bf16_layer.*\[gdn\]",
    ),
    _row("Packed GDN2", "gdn_torch_packed", rf"{_GDN}\[gdn2", rf"{_GDN_KERNEL}.*gdn2\]"),
    _row("GDN under tensor parallelism", "gdn_out_norm_tp", "test_gdn::test_two_tensor_parallel"),
    _row("GDN takes `cp_comm_type`", "gdn_cp_comm_type", "test_gdn::test_the_layer_takes_cp"),
    _row("GDN finds fla 0.4 to 0.6", "gdn_fla_moved", "test_gdn_fla::test_each_fla_release"),
    _row(
        "GDN's backward on Hopper, fla 0.5",
        "gdn_hopper_backward",
        rf"{_GDN_KERNEL}.*gdn\]|test_gdn_fla::test_flas_own_backward",
    ),
    _row("Packs without TE", "local_attention_packed", "test_fixes::test_a_padded_pack_equals"),
    _row(
        "MLA without TE",
        "local_attention_mla mla_te_flag mla_quantized_tensor",
        "test_mla::test_the_local_spec_builds",
    ),
    _row("DSA without TE", "dsa_spec_local", "test_dsa::test_the_fault_shows.*dsa_spec_local"),
    _row("GDN without TE or fla", "gdn_spec_local gdn_without_fla", rf"{_GDN}\[qwen"),
    _row("MoE without TE", "router_gemm", "test_fixes::test_the_fault_shows.*router_gemm"),
    _row("Norm recompute without TE", "recompute_without_te", "test_mla::test_norms_are"),
    _row("Repeatable MoE in bf16", "moe_combine_fp32", "test_fixes::test_two_passes_through"),
    _row(
        "Router replay with fusion",
        "router_replay_fused",
        "test_router::test_only_an_idle_replay",
        "test_router::test_replay_with_the_fused_router",
    ),
    _row("Expert bias with padding", "expert_bias_padding", "test_router::test_the_expert_bias"),
    _row(
        "MTP without labels",
        "mtp_without_labels mtp_unasked_loss mtp_unasked_loss_hybrid",
        "test_mtp::test_no_labels",
    ),
    _row("Fully masked micro-batch", "loss_fully_masked", "test_masked_loss::"),
    _row("Sharded model checkpoint", "checkpoint_writer", "test_resume::test_a_sharded_checkpoint"),
    _row(
        "Optimizer's default format",
        "optimizer_default_format",
        "test_resume::test_the_default_format",
    ),
    _row(
        "Resuming torch's Adam",
        "optimizer_shared_step optimizer_loaded_step optimizer_fresh_state",
        "test_resume::test_(each_parameter_counts|moments_load|a_new_optimizer)",
    ),
    _row(
        "verl: engine import and hooks",
        "verl_import verl_unwrap",
        "test_verl::test_(the_megatron_engine|models_can_be_unwrapped|training_hooks)",
    ),
    _row("verl: MLA forward", "verl_mla verl_unwrap", r"test_verl::test_packs_through.*\[mla"),
    _row(
        "verl: mbridge",
        "verl_mbridge_import verl_mbridge_model_type verl_mbridge_mla verl_mbridge_rope",
        "test_mbridge::test_mbridge_",
    ),
    _row("verl: recompute", "verl_recompute", "test_verl::test_recompute"),
    _row("verl: MTP", "verl_mtp", "test_verl::test_mtp_trains"),
    _row("verl: router replay", "verl_router_replay", "test_verl::test_router_replay"),
    _row("verl: `async_save`", "verl_async_save", "test_verl::test_async_save"),
    _row("The trainer's layouts over NCCL", "local_attention_packed", "test_nccl::"),
    _row("The trainer's PPO step", "local_attention_packed", "test_ppo::test_ppo_steps.*-mla_moe"),
)
