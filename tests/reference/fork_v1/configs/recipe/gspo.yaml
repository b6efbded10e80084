# @package _global_
# GSPO on GSM8K: one ratio for each response, which moves little and so is clipped tightly.
defaults:
  - gsm8k_grpo
actor:
  use_kl_loss: false
  policy_loss:
    loss_mode: gspo
  loss_agg_mode: seq-mean-token-mean
  clip_ratio_low: 3e-4
  clip_ratio_high: 4e-4
trainer:
  experiment_name: gspo
