# @package _global_
# As published, this loss counts every response equally.
actor:
  policy_loss:
    loss_mode: geo_mean
  loss_agg_mode: seq-mean-token-mean
