# @package _global_
# Every rank holds full models, and only the gradients are all-reduced.
model_engine: ddp
