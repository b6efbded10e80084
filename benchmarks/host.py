"""Measure the host's memory and time at a real size: `python -m benchmarks.host [SAMPLES]`."""

import json
import multiprocessing
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import rollout
import workers
from benchmarks import job, long_jobs
from config import TrainerConfig
from picoverl import distributed
from picoverl.run.checkpoints import Writer
from picoverl.run.identity import Identity

LENGTH = 16384
PHASES = ("gen", "reward", "adv", "update_actor")


def no_model(_: Any, pack: Any, _names: Any) -> Any:
    zeros = torch.zeros(len(pack.targets), requires_grad=True)
    return {"log_probs": zeros, "entropy": zeros.detach() + 1}


def batch(root: Path, samples: int, updates: int) -> str:
    """Measure a GRPO step on one rank, with no engine and no model."""
    (root / "plain.jsonl").write_text(
        "".join(f'{{"prompt": "{i}"}}\n' for i in range(samples // 8))
    )
    ids, zeros = torch.randint(32, 94, (64, LENGTH)), torch.zeros(LENGTH)
    responses = [rollout.Response(ids[row % 64], zeros, True) for row in range(samples)]
    settings = f"""rollout.n=8 data.train_batch_size={samples // 8}
        actor.ppo_mini_batch_size={samples // 8 // updates} data.max_response_length={LENGTH}
        actor.ppo_max_token_len_per_gpu={LENGTH + 8}"""
    before = job.resident_bytes("VmRSS")
    with (
        mock.patch.object(rollout.BuiltinEngine, "complete", lambda *_: responses),
        mock.patch.object(workers.PolicyModel, "__call__", no_model),
    ):
        peak, seconds = long_jobs.train(root, settings)
    per_token = (peak * 1e9 - before) / samples / LENGTH
    line = json.loads(next(root.glob("*/metrics.jsonl")).read_text())
    phases = ", ".join(f"{name} {line[f'timing_s/{name}']:.1f}" for name in PHASES)
    return (
        f"{samples} samples, {updates} updates: {per_token:.0f} bytes per token, "
        f"{seconds:.1f} s ({phases})"
    )


def saving(root: Path) -> str:
    state = {f"actor/weight/{index}": torch.ones(2**21) for index in range(150)}
    size = sum(tensor.nbytes for tensor in state.values())
    before = job.peak_bytes()
    distributed.start(60)
    writer = Writer(root, Identity({}, {}, {}), TrainerConfig(), in_background=False)
    writer.save(root / "global_step_1", {"step": 1}, state, write_extras=lambda _: None)
    added = (job.peak_bytes() - before) / size
    return f"Saving {size / 1e9:.1f} GB adds {added:.0%} of that to the peak"


def from_vllm(root: Path) -> str:
    """Measure the peak of Python's own objects in one call of the engine."""
    (root / "plain.jsonl").write_text("".join(f'{{"prompt": "{i}"}}\n' for i in range(8)))
    complete, peaks = rollout.VllmEngine.complete, []

    def traced(*arguments: Any) -> Any:
        tracemalloc.start()
        responses: Any = complete(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1] / sum(len(x.ids) for x in responses))
        tracemalloc.stop()
        return responses

    settings = """rollout.name=vllm rollout.n=4 data.train_batch_size=8 actor.ppo_mini_batch_size=8
        data.max_response_length=512 rollout.ignore_eos=true"""
    with mock.patch.object(rollout.VllmEngine, "complete", traced):
        long_jobs.train(root, settings)
    return f"vLLM's results take {peaks[0]:.0f} bytes per token"


def alone(measure: Callable[..., str], *sizes: int) -> str:
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with fresh, tempfile.TemporaryDirectory() as scratch:
        long_jobs.save_model(Path(scratch, "model"))
        return fresh.submit(measure, Path(scratch), *sizes).result()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(alone(saving), flush=True)
    for updates in (1, 4):
        print(alone(batch, int(sys.argv[1]) if sys.argv[1:] else 1024, updates), flush=True)
    print(alone(from_vllm))
