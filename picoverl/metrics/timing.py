"""Lets a stage time itself, as `@timed("gen")` or `with timed("gen")`, without holding a log."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import functools
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch

from picoverl import distributed, files
from picoverl.forward import cpu

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import ProfilerConfig

Timer = Callable[[str], AbstractContextManager[object]]

_timers: list[Timer] = [nullcontext]  # outside a run, nothing is timed


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """Adds to the metric `timing_s/<phase>`, and names the phase in traces and errors."""
    with _timers[-1](phase):
        yield


@contextmanager
def timing_with(timer: Timer) -> Iterator[None]:
    _timers.append(timer)
    try:
        yield
    finally:
        _timers.pop()




def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@functools.cache
def matrix_rate(dtype: torch.dtype) -> float:
    """The FLOP/s that this rank reaches on a large matrix product. MFU is a share of it."""
    size = 4096 if torch.cuda.is_available() else 1024
    x = torch.rand(size, size, generator=distributed.generator()).to(distributed.device(), dtype)
    times = []
    for _ in range(6):
        start = now()
        cpu.linear(x, x, None)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def _peak_on_gpu() -> float:
    """The trainer's. torch also counts vLLM's pool, even while that is asleep and unmapped."""
    module = sys.modules.get("vllm.device_allocator.cumem")
    pool = module and module.CuMemAllocator.instance
    return (torch.cuda.max_memory_allocated() - (pool.get_current_usage() if pool else 0)) / 2**30


def step_metrics(tokens: float, seconds: float) -> dict[str, float]:
    """Memory is rank 0's, and the largest so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
    on_gpu = torch.cuda.is_available()
    return {
        "perf/time_per_step": seconds,
        "perf/throughput": tokens / seconds / distributed.size(),
        "perf/cpu_memory_used_gb": on_host,
        "perf/max_memory_allocated_gb": _peak_on_gpu() if on_gpu else on_host,
    }




@contextmanager
def profiling(cfg: ProfilerConfig, step: int) -> Iterator[None]:
    if step not in cfg.steps:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = Path(cfg.save_path).expanduser() / f"step{step}-rank{distributed.rank()}.json"
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))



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
def with_memory_advice(phase: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if phase in ADVICE and _is_out_of_memory(error):
            error.add_note(f"Out of memory in the phase {phase}. Try {ADVICE[phase]}.")
        raise
