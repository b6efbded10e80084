# @package _global_
# verl's published PPO run on GSM8K, for one GPU. docs/published.md lists where it differs.
defaults:
  - gsm8k_ppo
data:
  max_prompt_length: 1024
actor:
  shuffle: true
  clip_ratio_c: 1e9  # above any ratio, since that verl had no dual clip
reward:
  gsm8k_method: first
trainer:
  total_training_steps: 435  # verl's 15 epochs, of 29 full batches each
  experiment_name: published_ppo
published:
  score: 0.567
  label: verl's PPO, Qwen2.5-0.5B-Instruct on GSM8K's test set
  source: https://github.com/eric-haibin-lin/verl-data/blob/experiments/gsm8k/Qwen2.5-0.5B-bsz256_2-prompt1024-resp512-0.567.log
