# @package _global_
# verl's published GRPO run with LoRA on GSM8K, for one GPU. docs/published.md lists where it differs.
defaults:
  - gsm8k_grpo
model:
  lora_rank: 32
  lora_alpha: 32
data:
  train_batch_size: 64
  max_response_length: 1024
  shuffle: false
actor:
  entropy_coeff: 0.001
  optim:
    lr: 3e-5
reward:
  gsm8k_method: first
trainer:
  total_training_steps: 116  # verl's one epoch, of full batches only
  test_freq: 5
  save_freq: 20
  experiment_name: published_lora
published:
  score: 0.543
  label: verl's GRPO with LoRA, Qwen2.5-0.5B-Instruct on GSM8K's test set
  source: https://github.com/eric-haibin-lin/verl-data/blob/experiments/gsm8k/Qwen2.5-0.5B-bsz64_2-prompt512-resp1024-lorarank32-score0.543.log
