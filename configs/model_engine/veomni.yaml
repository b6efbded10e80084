# @package _global_
# verl's veomni keys, carried out by DTensor and FSDP2. The reference follows the actor.
model_engine: veomni
ref:
  veomni:
    expert_parallel_size: ${actor.veomni.expert_parallel_size}
    ulysses_parallel_size: ${actor.veomni.ulysses_parallel_size}
    fsdp_size: ${actor.veomni.fsdp_size}
    param_offload: ${actor.veomni.param_offload}
actor:
  optim:
    lr_scheduler_type: cosine
critic:
  optim:
    lr_scheduler_type: cosine
