"""Adds to an out-of-memory error the phase that it came in, and the settings likely to help."""

from collections.abc import Iterator
from contextlib import contextmanager

_OFFLOAD = "actor.fsdp_config.optimizer_offload=true"
ADVICE = {
    "load": f"more ranks, {_OFFLOAD}, or model.lora_rank=32",
    "gen": f"a lower rollout.gpu_memory_utilization, a lower rollout.max_num_seqs, or {_OFFLOAD}",
    "reward": "a lower reward.reward_model.micro_batch_size_per_gpu, or " + _OFFLOAD,
    "old_log_prob": f"a lower rollout.log_prob_max_token_len_per_gpu, or {_OFFLOAD}",
    "ref": f"a lower ref.log_prob_max_token_len_per_gpu, or {_OFFLOAD}",
    "teacher": "a lower distillation.log_prob_max_token_len_per_gpu, or "
    "distillation.fsdp_config.offload_policy=true",
    "values": "a lower critic.ppo_max_token_len_per_gpu, or critic.fsdp.optimizer_offload=true",
    "adv": "a lower data.train_batch_size, or a lower data.max_response_length",
    "update_critic": f"a lower critic.ppo_max_token_len_per_gpu, {_OFFLOAD}, or for one long "
    "response a higher critic.ulysses_sequence_parallel_size",
    "update_actor": "a lower actor.ppo_max_token_len_per_gpu, "
    "model.enable_activation_offload=true, or for one long response a higher "
    "actor.ulysses_sequence_parallel_size",
    "save_checkpoint": "actor.checkpoint.async_save=false, or more machines",
}


def _is_out_of_memory(error: Exception) -> bool:
    """torch has a class for it only on a GPU, and vLLM's own allocator has none."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(each in str(error).lower() for each in words)


@contextmanager
def advice_on_memory(phase: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if phase in ADVICE and _is_out_of_memory(error):
            error.add_note(f"Out of memory in the phase {phase}. Try {ADVICE[phase]}.")
        raise
