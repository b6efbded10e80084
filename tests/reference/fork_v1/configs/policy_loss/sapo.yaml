# @package _global_
# As published, this loss counts every response equally.
actor:
  policy_loss:
    loss_mode: sapo
  loss_agg_mode: seq-mean-token-mean
