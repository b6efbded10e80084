# @package _global_
# FSDP2: weights, gradients and optimizer state are sharded over the ranks.
model_engine: dp
