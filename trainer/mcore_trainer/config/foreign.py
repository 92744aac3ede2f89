"""verl's keys that are not in the schema: older names, features that must be off, and idle ones."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

_A = "actor_rollout_ref"
_OVERRIDE = "*.megatron.override_transformer_config"
OLDER_NAMES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.enable": "reward.reward_model.enable",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager": "reward.reward_manager.name",
}

_OFF = ("none", "false")
# For each feature that is missing here: its keys, with the values that leave it off.
_MISSING: dict[str, dict[str, tuple[str, ...]]] = {
    "multi-turn rollouts and tools": {
        "*.multi_turn.enable": _OFF,
        "*.tool_config_path": _OFF,
        "*.function_tool_path": _OFF,
        "*.interaction_config_path": _OFF,
        "*.agent.agent_loop_config_path": _OFF,
        "*.agent.default_agent_loop": ("single_turn_agent",),
    },
    "images, videos and audio": {
        "data.image_key": ("images",),
        "data.video_key": ("videos",),
        "data.audio_key": ("audios",),
        "data.mm_processor_kwargs.*": (),
        "*.rollout.limit_images": _OFF,
    },
    "reward models and sandboxes": {
        "reward.reward_model.enable": _OFF,
        "*sandbox_fusion.url": _OFF,
    },
    "other policy losses": {
        "*.policy_loss.loss_mode": ("vanilla",),
        "algorithm.rollout_correction.loss_type": ("ppo_clip",),
    },
    "filtered or resampled batches": {
        "algorithm.filter_groups.enable": _OFF,
        "algorithm.use_pf_ppo": _OFF,
        "data.gen_batch_size": _OFF,
    },
    "other optimizers": {"*.optim.optimizer": ("adam", "adamw")},
    "multi-token prediction losses": {"*.model.mtp.enable": _OFF},
    "quantised rollouts": {"*.rollout.quantization": _OFF},
    "greedy training rollouts": {"*.rollout.do_sample": ("true",)},
    "initial weights in Megatron's format": {"*.megatron.use_dist_checkpointing": _OFF},
    "other MoE routers": {
        f"{_OVERRIDE}.moe_router_dtype": ("fp32",),
        f"{_OVERRIDE}.moe_router_load_balancing_type": ("none",),
    },
}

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
_ENGINE_TUNING = (
    "*_parallel_size",
    "agent.num_workers",
    "calculate_log_probs",
    "checkpoint_engine.*",
    "cudagraph_capture_sizes",
    "disable_log_stats",
    "dtype",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "enable_rollout_routing_replay",
    "engine_kwargs.*",
    "layered_summon",
    "load_format",
    "mode",
    "multi_stage_wake_up",
    "multi_turn.*",  # Those that turn it on are refused first.
    "name",
    "scheduling_policy",
    "skip_tokenizer_init",
    "val_kwargs.do_sample",  # In verl too, the temperature alone decides.
)
_IDLE = (
    *(f"{_OVERRIDE}.{name}" for name in _KERNEL_CHOICES),
    *(f"{_A}.rollout.{name}" for name in _ENGINE_TUNING),
    "model_engine",
    "algorithm.filter_groups.*",
    "data.dataloader_num_workers",
    "data.filter_overlong_prompts_workers",
    "data.return_multi_modal_inputs",
    "data.return_raw_chat",
    "data.val_batch_size",
    "data.validation_shuffle",
    "ray_kwargs.ray_init.num_cpus",
    "ray_kwargs.ray_init.runtime_env.py_executable",
    "trainer.balance_batch",  # It is always on.
    "trainer.max_critic_ckpt_to_keep",
    "trainer.ray_wait_register_center_timeout",
    "trainer.use_legacy_worker_impl",
    "*.entropy_checkpointing",
    "*.entropy_from_logits_*",
    "*.fsdp_config.*",
    "*.nccl_timeout",
    "*.ppo_micro_batch_size",
    "*.router_replay.*",
    "*.strategy",
    "*.trust_remote_code",  # Every supported architecture is built in.
    "*.ulysses_sequence_parallel_size",
    "*.use_fused_kernels",
    "*.use_remove_padding",
    "*.use_shm",
    "*.use_torch_compile",
    "*.model.enable_activation_offload",
    "*.model.enable_gradient_checkpointing",
    "*.model.fused_kernel_options.*",
    "*.model.use_liger",
    "*.megatron.*_mbridge",
    "*.megatron.dist_checkpointing_path",
    "*.megatron.expert_tensor_parallel_size",
    "*.megatron.override_ddp_config.overlap_*",
    "*.megatron.sequence_parallel",
    "*.megatron.use_distributed_optimizer",
    "*.megatron.virtual_pipeline_model_parallel_size",
    "*.override_optimizer_config.optimizer_cpu_offload",
    "*.override_optimizer_config.optimizer_offload_fraction",
    "*.override_optimizer_config.overlap_cpu_optimizer_d2h_h2d",
    "*.use_precision_aware_optimizer",
    f"{_A}.hybrid_engine",
    f"{_A}.actor.calculate_entropy",
    f"{_A}.*.log_prob_*",
    f"{_A}.ref.megatron.*_offload",
    *(
        f"{role}.megatron.{name}"
        for role in (f"{_A}.ref", "critic")
        for name in (
            "*_parallel_size",
            "dtype",
            "override_transformer_config.num_layers_in_*",
            "override_transformer_config.recompute_*",
        )
    ),
    "critic.forward_*",
)


def current_name(key: str) -> str:
    """verl still reads some reward settings from their older places."""
    for older, current in OLDER_NAMES.items():
        if f"{key}.".startswith(f"{older}."):
            return current + key.removeprefix(older)
    return key


def missing_feature(key: str, value: Any) -> str | None:
    """What this setting turns on that the trainer does not have."""
    for feature, keys in _MISSING.items():
        if any(fnmatchcase(key, x) and str(value).lower() not in off for x, off in keys.items()):
            return feature
    return None


def has_no_effect(key: str) -> bool:
    """For a setting that asks for no `missing_feature`."""
    switches = (pattern for keys in _MISSING.values() for pattern in keys)
    return any(fnmatchcase(key, pattern) for pattern in (*_IDLE, *switches))
