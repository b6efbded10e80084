# GRPO from the fine-tuned model, on all levels.
defaults:
  - ppo_trainer
  - _self_
model:
  path: runs/project/sft/hf
  dtype: float32  # as in sft.yaml
  enable_gradient_checkpointing: false
data:
  train_files: runs/project/train.jsonl
  val_files: runs/project/val.jsonl
  answer_key: answer
  train_batch_size: 8
  max_prompt_length: 96
  max_response_length: 6
  sampler:
    path: examples/project/task.py
reward:
  num_workers: 1
  custom_reward_function:
    path: examples/project/task.py
rollout:
  n: 8
  val_kwargs:
    n: 4
algorithm:
  adv_estimator: grpo
actor:
  ppo_mini_batch_size: ${data.train_batch_size}
  optim:
    lr: 1e-5
    lr_scheduler_type: cosine
trainer:
  total_training_steps: 20
  default_local_dir: runs/project/grpo
