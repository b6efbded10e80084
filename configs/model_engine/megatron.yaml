# @package _global_
# verl's megatron keys, carried out by DTensor and FSDP2. The reference follows the actor.
model_engine: megatron
ref:
  megatron:
    tensor_model_parallel_size: ${actor.megatron.tensor_model_parallel_size}
    expert_model_parallel_size: ${actor.megatron.expert_model_parallel_size}
    context_parallel_size: ${actor.megatron.context_parallel_size}
    param_offload: ${actor.megatron.param_offload}
