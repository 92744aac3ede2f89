"""verl's keys that tune machinery which this trainer does not have. None changes a result."""

from __future__ import annotations

from fnmatch import fnmatchcase

_A = "actor_rollout_ref"
_KERNEL_CHOICES = (
    "*_fusion",
    "attention_backend",
    "batch_p2p_comm",
    "cross_entropy_fusion_impl",
    "deallocate_pipeline_outputs",
    "moe_enable_deepep",
    "moe_grouped_gemm",
    "moe_shared_expert_overlap",
    "moe_token_dispatcher_type",
    "overlap_p2p_comm",
    "persist_layer_norm",
    "tp_comm_overlap",
    "use_flash_attn",
)
_PATTERNS = (
    *(f"*.megatron.override_transformer_config.{name}" for name in _KERNEL_CHOICES),
    "model_engine",
    "data.dataloader_num_workers",
    "data.filter_overlong_prompts_workers",
    "data.return_raw_chat",
    "data.val_batch_size",
    "trainer.max_critic_ckpt_to_keep",
    "*.strategy",
    "*.use_torch_compile",
    "*.fsdp_config.*",
    "*.model.use_remove_padding",
    "*.model.use_fused_kernels",
    "*.model.enable_gradient_checkpointing",
    "*.megatron.*_offload",
    "*.megatron.*_mbridge",
    "*.megatron.use_distributed_optimizer",
    "*.megatron.sequence_parallel",
    "*.megatron.expert_tensor_parallel_size",
    "*.megatron.virtual_pipeline_model_parallel_size",
    "*.router_replay.*",
    f"{_A}.hybrid_engine",
    f"{_A}.actor.calculate_entropy",
    f"{_A}.*.log_prob_*",
    f"{_A}.ref.megatron.*_parallel_size",
    "critic.megatron.*_parallel_size",
    "critic.forward_max_token_len_per_gpu",
    f"{_A}.rollout.name",
    f"{_A}.rollout.mode",
    f"{_A}.rollout.val_kwargs.do_sample",  # In verl too, the temperature alone decides.
    f"{_A}.rollout.*_parallel_size",
    f"{_A}.rollout.calculate_log_probs",
    f"{_A}.rollout.enable_chunked_prefill",
    f"{_A}.rollout.enable_prefix_caching",
    f"{_A}.rollout.enable_rollout_routing_replay",
    f"{_A}.rollout.load_format",
    f"{_A}.rollout.engine_kwargs.*",
)


def has_no_effect(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _PATTERNS)
