# optim=torchtitan, in verl's SFT command.
lr_scheduler_type: linear
