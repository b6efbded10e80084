"""How fast a run is: throughput, MFU, peak memory and profiler traces."""

import functools
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from picoverl import cpu, distributed, files
from picoverl.packing import Pack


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


class FlopCounter:
    """The model's own operations on the tokens that really ran. Recomputation does not count."""

    def __init__(self, model: Any) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        experts = getattr(config, "num_experts_per_tok", None)
        self.per_token = sum(
            2 * (weight[0].numel() * experts if experts and weight.dim() == 3 else weight.numel())
            for module in model.base_model.modules()
            if not isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
        )
        self.per_target = 0 if head is None else 2 * head.weight.numel()
        self.per_pair = 4 * config.num_hidden_layers * config.hidden_size  # of query and key
        self.in_training = 3 if all(each.requires_grad for each in model.parameters()) else 2
        self.total = 0.0

    def add(self, pack: Pack) -> None:
        prefixes = [
            0 if s.prefix is None else pack.segments[s.prefix].length for s in pack.segments
        ]
        pairs = sum(
            segment.length * (prefix + segment.length / 2)
            for segment, prefix in zip(pack.segments, prefixes, strict=True)
        )
        forward = self.per_token * pack.input_ids.numel() + self.per_target * len(pack.targets)
        forward += self.per_pair * pairs / pack.parts
        self.total += forward * (self.in_training if torch.is_grad_enabled() else 1)


def step_metrics(tokens: float, seconds: float) -> dict[str, float]:
    """Memory is rank 0's, and the largest so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
    on_gpu = torch.cuda.is_available()
    return {
        "perf/time_per_step": seconds,
        "perf/throughput": tokens / seconds / distributed.size(),
        "perf/cpu_memory_used_gb": on_host,
        "perf/max_memory_allocated_gb": (
            torch.cuda.max_memory_allocated() / 2**30 if on_gpu else on_host
        ),
    }


@contextmanager
def profiling(cfg: Any, step: int) -> Iterator[None]:
    """`cfg` is the `global_profiler` section."""
    if step not in cfg.steps:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    path = Path(cfg.save_path).expanduser() / f"step{step}-rank{distributed.rank()}.json"
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
