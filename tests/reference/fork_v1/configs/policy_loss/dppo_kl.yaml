# @package _global_
# DPPO limits the divergence, not the ratio, so its cap on the ratio is only a safety net.
actor:
  policy_loss:
    loss_mode: dppo_kl
  clip_ratio_c: 20.0
