# PPO on the tiny model of prepare.py. `make demo` runs it from the repository's root.
data:
  train_files: runs/demo/train.parquet
  val_files: runs/demo/test.parquet
  train_batch_size: 128
  max_prompt_length: 4
  max_response_length: 3
actor_rollout_ref:
  model:
    path: runs/demo/model
  rollout:
    n: 4
    max_num_seqs: 512
  actor:
    ppo_mini_batch_size: 32
    entropy_coeff: 0.2
    optim:
      lr: 1.0e-3
critic:
  optim:
    lr: 1.0e-3
reward:
  custom_reward_function:
    path: examples/demo/reward.py
trainer:
  total_training_steps: 100
  test_freq: 20
  n_gpus_per_node: 1
  default_local_dir: runs/demo
  resume_mode: disable
