# optim=megatron, in verl's SFT command.
lr_scheduler_type: constant
