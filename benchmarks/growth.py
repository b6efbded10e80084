"""Measure how the cost grows with the job: `python -m benchmarks.growth`."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import transformers

import config
import rollout
import train_ppo
import workers
from benchmarks import picoverl_side, speed
from benchmarks.host import no_model
from benchmarks.job import Job, resident_bytes
from picoverl import distributed
from picoverl.forward import attention, head
from picoverl.forward.packing import Segment


def more_prompts() -> None:
    texts = speed.questions()
    few = Job(speed.MODEL, texts[:2], [32] * 8, settings=["rollout.max_num_seqs=16"])
    small, large = speed.in_turn([speed.ours(few), speed.ours(few, prompts=texts[:2] * 10)], 2)
    slowdown = speed.median(large) / speed.median(small)
    growth = large[-1]["peak"] / small[-1]["peak"]
    print(f"Ten times the prompts: {slowdown:.1f} times the time, {growth:.2f} times the memory")


def attention_seconds(samples: int) -> float:
    segments = [Segment(500), *[Segment(256, prefix=0)] * samples]
    q, k, v = (torch.randn(1, h, 500 + 256 * samples, 64, requires_grad=True) for h in (9, 3, 3))
    layout, times = attention.PackedLayout(segments), []
    for _ in range(5):
        start = time.perf_counter()
        layout.attend(torch.nn.Module(), q, k, v, attention.AttentionOptions()).sum().backward()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def head_bytes(tokens: int) -> int:
    """Return the peak of a forward and backward pass, minus the gradient of the head's weight."""
    settings = transformers.LlamaConfig(
        vocab_size=152_000, hidden_size=64, num_hidden_layers=0, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(settings)
    hidden, ids = torch.randn(tokens, 64, requires_grad=True), torch.zeros(tokens, 1).long()
    before = resident_bytes("VmRSS")
    outputs = head.chunked_statistics(model, hidden, ids, head.HeadOptions(["entropy"]))
    (outputs["log_probs"] + outputs["entropy"]).sum().backward()
    return int(resident_bytes("VmHWM") - before - model.lm_head.weight.nbytes)


def bookkeeping(folder: Path) -> dict[str, float]:
    """Time the phases of a step on 8,192 samples of 1,024 tokens, with no engine and no model."""
    job = Job(speed.MODEL, [f"What is {n} + 1?" for n in range(1024)], [1024] * 8)
    more = ["trainer.total_training_steps=4", "actor.ppo_max_token_len_per_gpu=16384"]
    arguments = picoverl_side.arguments(replace(job, settings=more), folder)
    ids, seen = torch.randint(49152, (8192, 1024)), []
    responses = [rollout.Response(row, torch.zeros(1024), True) for row in ids]

    with (
        mock.patch.object(rollout.BuiltinEngine, "complete", lambda *_: responses),
        mock.patch.object(rollout.BuiltinEngine, "load"),
        mock.patch.object(workers.PolicyModel, "__call__", no_model),
        mock.patch.object(workers.Learner, "optimizer_step", return_value={}),
        mock.patch.object(workers, "local_gradient"),
        mock.patch.object(train_ppo.RunFolder, "export"),
        mock.patch.object(
            train_ppo.RunFolder, "write_metrics", lambda *given: seen.append(given[2])
        ),
    ):
        train_ppo.main(config.from_command_line(arguments))
    keys = [key for key in seen[0] if key.startswith("timing_s/")]
    return {
        key.removeprefix("timing_s/"): statistics.median(line[key] for line in seen[1:])
        for key in keys
    }


def main() -> None:
    ratio = attention_seconds(80) / attention_seconds(8)
    print(f"Ten times the samples of a prompt: {ratio:.1f} times the attention's time")
    for tokens in (512, 5120):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            extra = fresh.apply(head_bytes, [tokens]) / 1e6
        full = tokens * 152_000 * 4 / 1e6
        print(f"The head on {tokens} tokens: {extra:.0f} MB; full logits would be {full:.0f} MB")
    if distributed.device().type == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            seconds = bookkeeping(Path(folder))
        print("Bookkeeping:", ", ".join(f"{name} {x:.2f} s" for name, x in seconds.items()))
    more_prompts()


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
