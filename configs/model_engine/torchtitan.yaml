# @package _global_
# verl's torchtitan keys, carried out by DTensor and FSDP2. The reference follows the actor.
model_engine: torchtitan
ref:
  torchtitan:
    tensor_parallel_size: ${actor.torchtitan.tensor_parallel_size}
    expert_parallel_size: ${actor.torchtitan.expert_parallel_size}
    context_parallel_size: ${actor.torchtitan.context_parallel_size}
    data_parallel_replicate_size: ${actor.torchtitan.data_parallel_replicate_size}
    data_parallel_shard_size: ${actor.torchtitan.data_parallel_shard_size}
actor:
  optim:
    lr_scheduler_type: linear
critic:
  optim:
    lr_scheduler_type: linear
