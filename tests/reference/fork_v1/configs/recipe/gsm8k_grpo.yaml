# @package _global_
# GRPO on GSM8K, with the KL in the loss.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train_files: openai/gsm8k
  val_files: openai/gsm8k
  train_batch_size: 256
  filter_overlong_prompts: true
rollout:
  n: 5
actor:
  ppo_mini_batch_size: 64
  use_kl_loss: true
algorithm:
  adv_estimator: grpo
trainer:
  total_epochs: 15
  test_freq: 10
  save_freq: 50
  max_actor_ckpt_to_keep: 2
  experiment_name: gsm8k_grpo
