# GRPO on GSM8K, sized for one large GPU. For PPO, set algorithm.adv_estimator=gae.
data:
  train_files: data/gsm8k/train.parquet
  val_files: data/gsm8k/test.parquet
  train_batch_size: 128
  max_prompt_length: 320
  max_response_length: 512
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-0.5B-Instruct
  rollout:
    n: 8
    max_num_seqs: 1024
  actor:
    ppo_mini_batch_size: 64
    use_kl_loss: true
    optim:
      lr: 1.0e-6
reward:
  custom_reward_function:
    path: examples/gsm8k/reward.py
trainer:
  total_epochs: 3
  test_freq: 20
  default_local_dir: runs/gsm8k
