# @package _global_
# GRPO on two-digit sums and differences. It learns in minutes on a laptop's CPU.
data:
  train_files: builtin:arithmetic
  val_files: builtin:arithmetic
  train_batch_size: 8
  max_prompt_length: 64
  max_response_length: 16
model:
  enable_gradient_checkpointing: false
rollout:
  n: 8
actor:
  ppo_mini_batch_size: ${data.train_batch_size}
  optim:
    lr: 1e-5
    lr_scheduler_type: cosine  # late steps at the full rate lower the accuracy
algorithm:
  adv_estimator: grpo
trainer:
  total_training_steps: 30
  test_freq: 10
  experiment_name: demo
  default_local_dir: null
