"""The settings that three of verl's example scripts pass to its trainer, by default."""

A = "actor_rollout_ref"


def _under(prefix, settings):
    return [f"{prefix}.{setting}" for setting in settings.split()]


_EVERY_SCRIPT = [
    "model_engine=megatron",
    "ray_kwargs.ray_init.runtime_env.py_executable="
    "uv -v run --frozen --all-packages --extra vllm --extra megatron",
    f"{A}.model.use_remove_padding=True",
    f"{A}.ref.log_prob_use_dynamic_bsz=True",
    *_under(f"{A}.actor", "use_dynamic_bsz=True entropy_coeff=0"),
    *_under(f"{A}.rollout", "name=vllm gpu_memory_utilization=0.6 log_prob_use_dynamic_bsz=True"),
    *_under("trainer", 'balance_batch=True logger=["console","wandb"] test_freq=5'),
    *_under("trainer", "n_gpus_per_node=8 nnodes=1"),
]
_TWO_BY_TWO = "tensor_model_parallel_size=2 pipeline_model_parallel_size=2"
_DENSE = [
    *_EVERY_SCRIPT,
    "data.train_files=['~/data/gsm8k/train.parquet', '~/data/math/train.parquet']",
    "data.val_files=['~/data/gsm8k/test.parquet', '~/data/math/test.parquet']",
    *_under("data", "train_batch_size=1024 max_prompt_length=1024 max_response_length=2048"),
    *_under("data", "filter_overlong_prompts=True truncation=error"),
    f"{A}.model.path=Qwen/Qwen3-8B",
    *_under(f"{A}.actor", "optim.lr=1e-6 ppo_mini_batch_size=256 ppo_max_token_len_per_gpu=24576"),
    *_under(f"{A}.actor.megatron", _TWO_BY_TWO),
    *_under(f"{A}.rollout", "tensor_model_parallel_size=2 log_prob_max_token_len_per_gpu=24576"),
    f"{A}.ref.log_prob_max_token_len_per_gpu=24576",
    *_under(f"{A}.ref.megatron", _TWO_BY_TWO),
    *_under("trainer", "experiment_name=qwen3_8b_vllm_megatron save_freq=20 total_epochs=15"),
]
_MOE_LAYOUT = """
    tensor_model_parallel_size=4 pipeline_model_parallel_size=2 expert_model_parallel_size=2
    virtual_pipeline_model_parallel_size=2 context_parallel_size=1
    param_offload=True use_mbridge=True
"""
_MOE_SCORING = "log_prob_max_token_len_per_gpu=40960 log_prob_micro_batch_size_per_gpu=4"

SCRIPTS = {
    "ppo_8b": [
        *_DENSE,
        "algorithm.adv_estimator=gae",
        f"{A}.rollout.n=1",
        *_under("critic.model", "path=Qwen/Qwen3-8B use_remove_padding=True"),
        *_under("critic", "optim.lr=1e-5 use_dynamic_bsz=True ppo_max_token_len_per_gpu=24576"),
        *_under("critic.megatron", _TWO_BY_TWO),
        *_under("trainer", "critic_warmup=0 project_name=verl_ppo_gsm8k_math"),
    ],
    "grpo_8b": [
        *_DENSE,
        *_under("algorithm", "adv_estimator=grpo use_kl_in_reward=False"),
        *_under(f"{A}.actor", "use_kl_loss=True kl_loss_coef=0.001 kl_loss_type=low_var_kl"),
        f"{A}.rollout.n=5",
        "trainer.project_name=verl_grpo_gsm8k_math",
    ],
    "grpo_30b_a3b": [
        *_EVERY_SCRIPT,
        *_under("algorithm", "adv_estimator=grpo use_kl_in_reward=False kl_ctrl.kl_coef=0.0"),
        "reward_model.reward_manager=dapo",
        "+reward_model.reward_kwargs.max_resp_len=8192",
        *_under(
            "+reward_model.reward_kwargs.overlong_buffer_cfg",
            "enable=True len=4096 penalty_factor=1.0 log=False",
        ),
        *_under(
            "data",
            """train_files=data/DAPO-Math-17k/data/dapo-math-17k.parquet
            val_files=data/AIME-2024/data/aime-2024.parquet train_batch_size=512 prompt_key=prompt
            return_raw_chat=True max_prompt_length=2048 max_response_length=8192
            filter_overlong_prompts=False truncation=left""",
        ),
        f"{A}.model.path=Qwen/Qwen3-30B-A3B-Base",
        *_under(f"{A}.model", "use_fused_kernels=True enable_gradient_checkpointing=True"),
        *_under(
            f"{A}.actor",
            """optim.lr=1e-5 ppo_mini_batch_size=16 ppo_micro_batch_size_per_gpu=2
            ppo_max_token_len_per_gpu=30720 use_kl_loss=False kl_loss_coef=0.0
            kl_loss_type=low_var_kl clip_ratio_low=0.2 clip_ratio_high=0.28 clip_ratio_c=10.0
            loss_agg_mode=token-mean""",
        ),
        *_under(f"{A}.actor.megatron", f"{_MOE_LAYOUT} optimizer_offload=True grad_offload=True"),
        *_under(
            f"+{A}.actor.megatron.override_transformer_config",
            """recompute_method=uniform recompute_granularity=full recompute_num_layers=1
            apply_rope_fusion=True masked_softmax_fusion=True bias_activation_fusion=True
            bias_dropout_fusion=True gradient_accumulation_fusion=True persist_layer_norm=True
            deallocate_pipeline_outputs=True moe_grouped_gemm=True moe_permute_fusion=True""",
        ),
        *_under(
            f"{A}.rollout",
            f"""{_MOE_SCORING} tensor_model_parallel_size=4 expert_parallel_size=2 n=8
            calculate_log_probs=True enable_chunked_prefill=True max_num_seqs=1024
            max_num_batched_tokens=10240 max_model_len=10240 prompt_length=2048
            response_length=8192 temperature=1.0 top_p=1
            checkpoint_engine.update_weights_bucket_megabytes=4096""",
        ),
        f"+{A}.rollout.moe_tensor_parallel_size=2",
        *_under(f"{A}.rollout.val_kwargs", "do_sample=True temperature=1.0 top_p=0.7 n=1"),
        *_under(f"{A}.ref", _MOE_SCORING),
        *_under(f"{A}.ref.megatron", _MOE_LAYOUT),
        *_under(
            "trainer",
            """project_name=verl_grpo_dapo_math experiment_name=qwen3_30b_a3b_vllm_megatron
            save_freq=50 total_epochs=1000 resume_mode=auto val_before_train=False
            log_val_generations=10""",
        ),
    ],
}
