# GRPO on GSM8K with a model that is small enough to learn in minutes on one H100 or H200.
data:
  train_files: data/gsm8k/train.parquet
  val_files: data/gsm8k/test.parquet
  train_batch_size: 47 # It divides the 7,473 problems, so an epoch leaves none out.
  max_prompt_length: 320
  max_response_length: 256
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-360M-Instruct
  rollout:
    # Few of this model's answers are right, and a group without one teaches nothing.
    n: 16
    temperature: 0.8
    max_num_seqs: 768
  actor:
    ppo_mini_batch_size: 47
    ppo_max_token_len_per_gpu: 32768
    optim:
      # SmolLM2's weights are several times as large as Qwen's, and so is this.
      lr: 5.0e-5
      lr_warmup_steps: 5
      lr_decay_style: linear
reward:
  custom_reward_function:
    path: examples/gsm8k/reward.py
    reward_kwargs:
      unmarked_score: 0.8
trainer:
  total_epochs: 1
  test_freq: 20
  default_local_dir: runs/gsm8k-smollm2
