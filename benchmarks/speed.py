"""Compare step time and memory with TRL, and measure each technique: `make bench`.

The processes of a comparison take their steps in turn, so that changes in the machine's speed
reach them all alike.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch
import tyro

from benchmarks.job import REPORT, Job
from benchmarks.techniques import SWITCHES
from data import GSM8K, GSM8K_INSTRUCTION
from examples.count_dots import Dots
from picoverl import distributed
from picoverl.engines import vllm_setup
from picoverl.errors import ConfigError
from picoverl.forward.model import FlopCounter
from picoverl.metrics import timing
from picoverl.models.source import ModelSource
from picoverl.prompts import tables

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
Reports = list[dict[str, Any]]
Part = Literal[
    "short", "long", "uneven", "kl", "image", "preamble", "bf16", "ppo", "fuse", "techniques"
]


class Side(NamedTuple):
    """One process of a comparison."""

    python: str
    module: str  # in benchmarks/
    job: Job
    checkout: Path = Path(__file__).parents[1]


def questions() -> list[str]:
    shared = os.environ.get("PICOVERL_SHARED")
    try:
        source = f"{shared}/gsm8k/train.jsonl" if shared else GSM8K
        (table,) = tables.find("GSM8K", source, "train", header_words=())
        return [row["question"] for _, row in islice(table.rows(), 40)]
    except ConfigError:
        print("GSM8K is out of reach, so made-up problems of its length stand in for it.")
        return [
            f"A baker makes {n} loaves each morning and sells a third of them before noon. In the "
            f"afternoon she sells {n // 4} more, at 3 dollars each. How many loaves are left?"
            for n in range(24, 64)
        ]


def workloads() -> dict[str, Job]:
    texts, tokenizer = questions(), ModelSource.read("model", MODEL).tokenizer
    asked = [f"{text} {GSM8K_INSTRUCTION}" for text in texts]
    joined = (" ".join(texts[start : start + 20]) for start in (0, 20))
    long = [tokenizer.decode(tokenizer(text)["input_ids"][:520]) for text in joined]
    preamble = tokenizer.decode(tokenizer(" ".join(texts[20:]))["input_ids"][:550])
    vllm = torch.cuda.is_available() and vllm_setup.version() is not None
    return {
        "short": Job(MODEL, asked[:4], [64] * 8, vllm=vllm),
        "long": Job(MODEL, long, [32] * 8, vllm=vllm),
        "no preamble": Job(MODEL, asked[:8], [16] * 8, vllm=vllm),
        "with one": Job(
            MODEL, [f"{preamble}\n\n{text}" for text in asked[:8]], [16] * 8, vllm=vllm
        ),
        "uneven": Job(MODEL, asked[:1], list(range(64, 513, 64)), vllm=vllm),
    }


def in_turn(sides: Sequence[Side], steps: int) -> list[Reports]:
    """Return each side's reports. A first step warms it up, and is not reported."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes: list[Any] = []
        for index, side in enumerate(sides):
            # Empty fields are left out, since another checkout's Job may lack them.
            fields = {name: value for name, value in asdict(side.job).items() if value}
            (folder / f"{index}.json").write_text(json.dumps(fields))
            process = subprocess.Popen(
                [side.python, "-m", f"benchmarks.{side.module}", folder / f"{index}.json"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context((folder / f"{index}.log").open("w")),
                text=True,
                env=trl_environment() if side.module == "trl_side" else None,
                cwd=side.checkout,
            )
            processes.append(stack.enter_context(process))
        reports: list[Reports] = [[] for _ in sides]
        for _ in range(1 + steps):
            for index, process in enumerate(processes):
                print(file=process.stdin, flush=True)
                line = next((x for x in process.stdout if x.startswith(REPORT)), None)
                if line is None:
                    sys.exit((folder / f"{index}.log").read_text())
                timing.peak_flops.cache_clear()  # it drifts with the steps' times
                rate = timing.peak_flops(distributed.dtype_of(sides[index].job.dtype))
                reports[index].append(json.loads(line.removeprefix(REPORT)) | {"rate": rate})
    for side, side_reports in zip(sides, reports, strict=True):
        expected = len(side.job.prompts) * sum(side.job.lengths)
        for report in side_reports:
            assert round(report["tokens"]) == expected, "the lengths were not kept"
    return [side_reports[1:] for side_reports in reports]


def trl_environment() -> dict[str, str]:
    """Return this process's environment, without the variable that picoverl has set in it."""
    return {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}


def ours(job: Job, **changes: Any) -> Side:
    return Side(sys.executable, "picoverl_side", replace(job, **changes))


def median(reports: Reports, phase: str = "step") -> float:
    return float(statistics.median(report["seconds"].get(phase, 0) for report in reports))


def needed_flops(job: Job) -> float:
    """Return the operations of a GRPO step that computes each prompt once, for either side."""
    source = ModelSource.read("model", MODEL)
    counter = FlopCounter(source.empty_policy())
    chats = [[{"role": "user", "content": text}] for text in job.prompts]
    ids = source.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts = [len(prompt) for prompt in ids]
    sampled = len(prompts) * sum(job.lengths)
    pairs = sum(p * p / 2 + sum(n * (p + n / 2) for n in job.lengths) for p in prompts)
    one_pass = counter.per_token * (sum(prompts) + sampled) + counter.per_target * sampled
    passes = 5 if job.kl else 4  # generation, the update at three, and the reference
    return float(passes * (one_pass + counter.per_pair * pairs))


def against_trl(name: str, job: Job, trl_python: str, steps: int) -> None:
    results = in_turn([Side(trl_python, "trl_side", job), ours(job)], steps)
    rate = statistics.median(report["rate"] for reports in results for report in reports)
    least = needed_flops(job) / rate
    for side, reports in zip(("TRL", "picoverl"), results, strict=True):
        times, step = [report["seconds"]["step"] for report in reports], median(reports)
        peak, generating = reports[-1]["peak"], median(reports, "gen")
        share = "" if job.image else f"{least / step:.0%} of {rate / 1e9:.0f} GFLOP/s"
        print(
            f"| {name} | {side} | {step:.1f} s ({min(times):.1f} to {max(times):.1f}) "
            f"| {generating:.1f} s | {step - generating:.1f} s | {reports[0]['tokens'] / step:.0f} "
            f"| {share} | {peak / 1e9:.2f} GB "
            f"| {median(results[0]) / step:.1f} | {peak / results[0][-1]['peak']:.2f} |",
            flush=True,
        )


def compare(title: str, variants: dict[str, Side], steps: int) -> None:
    """Print each variant's time against the first's. They run a few at a time, to save memory."""
    print(f"\n| {title} | step | time against the first | peak memory |\n|---|---|---|---|")
    first, *others = variants
    for start in range(0, len(others), 3):
        names = [first, *others[start : start + 3]]
        results = in_turn([variants[name] for name in names], steps)
        for name, reports in zip(names, results, strict=True):
            if name == first and start > 0:
                continue
            ratio, peak = median(reports) / median(results[0]), reports[-1]["peak"] / 1e9
            print(f"| {name} | {median(reports):.1f} s | {ratio:.2f} | {peak:.2f} GB |", flush=True)


def main(
    parts: tuple[Part, ...] = get_args(Part),
    steps: int = 3,
    trl_python: str = ".venv-trl/bin/python",
    against: Path | None = None,
) -> None:
    """Print the tables of docs/benchmarks.md.

    Args:
        parts: What to measure.
        steps: Timed steps for each process.
        trl_python: The interpreter of an environment with TRL.
        against: Another checkout of picoverl, to compare the workloads with in place of TRL.
    """
    jobs = workloads()
    short, uneven = jobs["short"], jobs["uneven"]
    jobs["kl"] = replace(short, kl=True)
    scratch = tempfile.TemporaryDirectory()
    Dots(["train"])[3]["images"][0].save(image := f"{scratch.name}/dots.png")
    jobs["image"] = Job(VISION_MODEL, ["Describe it."], [32] * 8, vllm=short.vllm, image=image)
    hardware = torch.backends.cpu.get_cpu_capability()
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else hardware
    print(f"{hardware}, {torch.get_num_threads()} threads\n")
    if against:
        for name in parts:
            if name in jobs:
                here = ours(jobs[name])
                compare(name, {str(against): here._replace(checkout=against), "this": here}, steps)
        return
    print(
        "| workload | trainer | step (range) | generating | the rest | new tokens per second "
        "| share of the matrix rate | peak memory | speed against TRL | memory against TRL |"
    )
    print("|---" * 10 + "|")
    for name in parts:
        if name in jobs:
            against_trl(name, jobs[name], trl_python, steps)
    if "preamble" in parts:
        variants = {name: ours(jobs[name]) for name in ("no preamble", "with one")}
        compare("8 questions, and 550 tokens before them", variants, steps)
    if "bf16" in parts and distributed.dtype_of("auto") == torch.bfloat16:
        variants = {dtype: ours(short, dtype=dtype) for dtype in ("float32", "bfloat16")}
        compare("`short` in", variants, steps)
    elif "bf16" in parts:
        print("\nThis hardware has no bfloat16.")
    group = replace(short, prompts=short.prompts[:1])  # the techniques act inside a group
    if "ppo" in parts:
        ppo = ["algorithm.adv_estimator=gae"]
        variants = {
            "packed": ours(group, settings=ppo),
            "padded": ours(group, settings=ppo, without="the packed pass"),
        }
        compare("a PPO step on one prompt of `short`", variants, steps)
    if "fuse" in parts:
        choices = ("model.fuse=false", "model.fuse=true", "model.compile=true")
        compare("`short` with", {each: ours(short, settings=[each]) for each in choices}, steps)
    if "techniques" in parts:
        on_uneven = "dropping finished rows"
        general = [name for name in SWITCHES if name not in (on_uneven, "the packed pass")]
        variants = {name or "nothing": ours(group, without=name) for name in general}
        compare("turned off, on one prompt of `short`", variants, steps)
        variants = {name or "nothing": ours(uneven, without=name) for name in ("", on_uneven)}
        compare("turned off, on `uneven`", variants, steps)


if __name__ == "__main__":
    tyro.cli(main)
