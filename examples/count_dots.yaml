# GRPO teaches SmolVLM to count dots. It runs on a CPU.
defaults:
  - ppo_trainer
  - _self_
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  custom_cls:
    path: examples/count_dots.py
    name: Dots
  train_files: train
  val_files: val
  train_batch_size: 4
  max_prompt_length: 128
  max_response_length: 6
  mm_processor_kwargs:
    do_image_splitting: false  # one tile per image, and not seventeen
rollout:
  n: 8
algorithm:
  adv_estimator: grpo
actor:
  freeze_vision_tower: true
  ppo_mini_batch_size: ${data.train_batch_size}
  optim:
    lr: 1e-5
trainer:
  total_training_steps: 12
  experiment_name: count_dots
  default_local_dir: null
