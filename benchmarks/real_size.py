"""Profile GRPO steps of a random 0.5B-shaped model on a GPU: `python -m benchmarks.real_size`.

It downloads nothing. Further arguments are settings, as for train_ppo.py.
"""

import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers

import config
import train_ppo
import workers
from benchmarks import estimates, picoverl_side
from benchmarks.job import Job
from picoverl.engines.decoding import SharedPromptDecoder
from picoverl.metrics import timing
from picoverl.run import memory

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 32, 256, 8, 512
TIMED_STEPS = 3  # after one that warms up, and before one that is profiled
SHOWN = (
    "timing_s/step",
    "timing_s/gen",
    "timing_s/update_actor",
    "perf/mfu/actor",
    "perf/max_memory_allocated_gb",
    "rollout_corr/logprob_diff_mean",
    "actor/grad_norm",
)


def save_random_model(folder: Path) -> None:
    """Save the model, with a tokenizer that reads each number as the token with that id."""
    shape = estimates.source_of("0.5B", lora_rank=0).config
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(folder / "model")
    numbers = {str(index): index for index in range(shape.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="1")
    tokenizer.save_pretrained(folder / "tokenizer")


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
        events = [event for event in profiler.key_averages() if event.device_type.name == "CPU"]
        events.sort(key=lambda event: -event.self_device_time_total)
        busy = sum(event.self_device_time_total for event in events)
        print(f"\n{owner.__name__}.{method}: the device is busy for {busy / 1e3:.1f} ms")
        for event in events[:12]:
            print(f"  {event.self_device_time_total / 1e3:8.1f} ms {event.count:6} x {event.key}")
        return result

    return mock.patch.object(owner, method, wrapper)


def main(settings: list[str], folder: Path) -> None:
    save_random_model(folder)
    draw = random.Random(0)
    numbers = [draw.choices(range(2, 150_000), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    prompts = [" ".join(map(str, ids)) for ids in numbers]
    changes = [f"model.tokenizer_path={folder}/tokenizer"]
    changes += [f"trainer.total_training_steps={TIMED_STEPS + 2}", "trainer.save_freq=-1"]
    changes += settings
    job = Job(f"{folder}/model", prompts, [NEW_TOKENS] * SAMPLES, "bfloat16", settings=changes)
    setup = train_ppo.prepare(config.from_command_line(picoverl_side.arguments(job, folder)))
    midway = (TIMED_STEPS + 1) * (NEW_TOKENS - 1) + NEW_TOKENS // 2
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
    print(f"matrix rate: {timing.peak_flops(torch.bfloat16) / 1e12:.0f} TFLOP/s")
    print(memory.estimate(setup))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
