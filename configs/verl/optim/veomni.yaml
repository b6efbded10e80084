# optim=veomni, in verl's SFT command.
lr_scheduler_type: cosine
