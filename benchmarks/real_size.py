"""Profile GRPO steps of a random 0.5B-shaped model on a GPU: `python -m benchmarks.real_size`.

It first times the micro-batch that `counted_time` counts, fused and unfused. It downloads nothing.
`--tiny` takes a model that suits a CPU. Further arguments are settings, as for train_ppo.py.
"""

import gc
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers
from torch.autograd import DeviceType

import config
import train_ppo
import workers
from benchmarks import counted_time, estimates, picoverl_side
from benchmarks.job import Job
from picoverl import distributed
from picoverl.engines.decoding import SharedPromptDecoder
from picoverl.forward.packing import Pack
from picoverl.metrics import timing
from picoverl.run import memory

# The number of prompts, their length, and that of each response.
WORKLOADS = {"0.5B": (32, 256, 256), "tiny": (2, 8, 8)}
SAMPLES = 8
TIMED_STEPS = 2  # after one that warms up, and before one that is profiled
# Kernels are listed in place of operators, since a fused kernel belongs to none.
BUSY_DEVICE = DeviceType.CUDA if torch.cuda.is_available() else DeviceType.CPU
SHOWN = (
    "timing_s/step",
    "timing_s/gen",
    "timing_s/update_actor",
    "perf/mfu/actor",
    "perf/max_memory_allocated_gb",
    "rollout_corr/logprob_diff_mean",
    "actor/grad_norm",
)


def save_random_model(size: str, folder: Path) -> None:
    """Save the model, with a tokenizer that reads each number as the token with that id."""
    shape = estimates.source_of(size, lora_rank=0).config
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(folder / "model")
    numbers = {str(index): index for index in range(shape.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="1")
    tokenizer.save_pretrained(folder / "tokenizer")


def microseconds(event: Any) -> float:
    """Return the time of a kernel on a GPU, or of an operator on a CPU."""
    return float(event.self_device_time_total or event.self_cpu_time_total)


def profiling_one_call(owner: type, method: str, number: int) -> Any:
    """Print where the device's time goes in the call with this number."""
    original: Callable[..., Any] = getattr(owner, method)
    calls = 0

    def wrapper(*arguments: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls != number:
            return original(*arguments)
        with torch.profiler.profile() as profiler:
            result = original(*arguments)
            timing.now()
        events = [event for event in profiler.key_averages() if event.device_type == BUSY_DEVICE]
        events = [event for event in events if not event.is_user_annotation]
        events.sort(key=lambda event: -microseconds(event))
        busy = sum(map(microseconds, events))
        print(f"\n{owner.__name__}.{method}: the device is busy for {busy / 1e3:.1f} ms")
        for event in events[:12]:
            print(f"  {microseconds(event) / 1e3:8.1f} ms {event.count:6} x {event.key[:90]}")
        return result

    return mock.patch.object(owner, method, wrapper)


def micro_batch_seconds(size: str, setup: Any, fuse: bool | None) -> float:
    """Return the best of a few forward and backward passes over the counted micro-batch."""
    settings = replace(setup.config, model=replace(setup.config.model, fuse=fuse))
    actor = counted_time.ready_actor(replace(setup, config=settings))
    prompts, responses = counted_time.full_micro_batch(counted_time.setup_of(size).config)
    pack = Pack(prompts, responses, actor.device)
    times = []
    for _ in range(4):
        start = timing.now()
        actor.model(pack, counted_time.OUTPUTS)["log_probs"].sum().backward()
        times.append(timing.now() - start)
    return min(times)


def main(size: str, settings: list[str], folder: Path) -> None:
    save_random_model(size, folder)
    count, prompt_tokens, new_tokens = WORKLOADS[size]
    draw = random.Random(0)
    words = range(2, estimates.SHAPES[size][2]["vocab_size"])
    prompts = [" ".join(map(str, draw.choices(words, k=prompt_tokens))) for _ in range(count)]
    changes = [f"model.tokenizer_path={folder}/tokenizer"]
    changes += [f"trainer.total_training_steps={TIMED_STEPS + 2}", "trainer.save_freq=-1"]
    changes += settings
    job = Job(f"{folder}/model", prompts, [new_tokens] * SAMPLES, "bfloat16", settings=changes)
    setup = train_ppo.prepare(config.from_command_line(picoverl_side.arguments(job, folder)))
    distributed.start(setup.config.trainer.nccl_timeout)
    for name, fuse in (("with these settings", setup.config.model.fuse), ("unfused", False)):
        seconds = micro_batch_seconds(size, setup, fuse)
        print(f"measured micro-batch, {name}: {seconds * 1e3:.1f} ms", flush=True)
        gc.collect()  # that actor's memory

    midway = (TIMED_STEPS + 1) * (new_tokens - 1) + new_tokens // 2
    with (
        profiling_one_call(SharedPromptDecoder, "advance", midway),
        profiling_one_call(workers.Actor, "update", TIMED_STEPS + 2),
    ):
        train_ppo.train(setup)

    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    print(f"\n{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}")
    for name in SHOWN:
        values = [line[name] for line in lines[1:-1]]
        print(f"{name}: {statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})")
    print(f"matrix rate: {timing.peak_flops(torch.bfloat16) / 1e12:.3g} TFLOP/s")
    print(memory.estimate(setup))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [word for word in sys.argv[1:] if word != "--tiny"]
        main("tiny" if "--tiny" in sys.argv else "0.5B", overrides, Path(scratch))
