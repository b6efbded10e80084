# @package _global_
# Every rank holds whole models, and only gradients travel.
model_engine: ddp
