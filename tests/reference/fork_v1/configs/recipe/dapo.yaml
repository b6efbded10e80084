# @package _global_
# DAPO on GSM8K: a higher upper clip, dynamic sampling, an overlong penalty and no KL.
defaults:
  - gsm8k_grpo
actor:
  use_kl_loss: false
  clip_ratio_low: 0.2
  clip_ratio_high: 0.28
  clip_ratio_c: 10.0
  loss_agg_mode: token-mean
rollout:
  n: 16
algorithm:
  filter_groups:
    enable: true
    metric: acc
    max_num_gen_batches: 10
reward:
  reward_kwargs:
    overlong_buffer_cfg:
      enable: true
      len: 128
trainer:
  experiment_name: dapo
