# @package _global_
# PPO on GSM8K, with verl's main hyperparameters. published_ppo follows its run more closely.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: openai/gsm8k
  val_files: openai/gsm8k
  train_batch_size: 256
  max_response_length: 512
  filter_overlong_prompts: true
actor:
  ppo_mini_batch_size: 64
  entropy_coeff: 0.001
  optim:
    lr: 1e-6
critic:
  optim:
    lr: 1e-5
algorithm:
  adv_estimator: gae
  use_kl_in_reward: true
  kl_ctrl:
    kl_coef: 0.001
trainer:
  total_epochs: 15
  test_freq: 10
  save_freq: 50
  max_actor_ckpt_to_keep: 2
  experiment_name: gsm8k_ppo
