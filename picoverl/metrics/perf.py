"""How fast a run is: throughput, MFU, peak memory and profiler traces."""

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


class ProfilerSettings(Protocol):
    @property
    def steps(self) -> tuple[int, ...]: ...
    @property
    def save_path(self) -> str: ...


@contextmanager
def profiling(cfg: ProfilerSettings, step: int) -> Iterator[None]:
    if step not in cfg.steps:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = Path(cfg.save_path).expanduser() / f"step{step}-rank{distributed.rank()}.json"
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
