# @package _global_
# Dr. GRPO on GSM8K: no division by the group's spread or by the response's length, and no KL.
defaults:
  - gsm8k_grpo
actor:
  use_kl_loss: false
  loss_agg_mode: seq-mean-token-sum-norm
algorithm:
  norm_adv_by_std_in_grpo: false
trainer:
  experiment_name: dr_grpo
