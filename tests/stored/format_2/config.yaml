data:
  train_files: train.jsonl
  train_batch_size: 4
  max_prompt_length: 4
  max_response_length: 3
algorithm:
  use_kl_in_reward: true
  kl_ctrl:
    type: adaptive
    horizon: 10
actor_rollout_ref:
  model:
    path: model
  rollout:
    n: 2
  actor:
    ppo_mini_batch_size: 2
    optim:
      lr: 1.0e-2
reward:
  num_workers: 1
  custom_reward_function:
    path: reward.py
trainer:
  total_training_steps: 2
  logger: []
  default_local_dir: run
