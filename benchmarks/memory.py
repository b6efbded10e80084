"""Compare sharding with replication on the demo: `python -m benchmarks.memory [RANKS ...]`.

Memory is the largest rank's peak, above the process's size after its imports.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import config
import train_ppo
from benchmarks.job import REPORT, peak_bytes, resident_bytes
from picoverl import distributed
from picoverl.run import memory

STEPS = 3


def one_rank(arguments: list[str]) -> None:
    at_the_start = 0 if distributed.device().type == "cuda" else resident_bytes("VmRSS")
    setup = train_ppo.prepare(config.from_command_line(arguments))
    train_ppo.train(setup)
    peak = max(distributed.gather_lists([peak_bytes() - at_the_start]))
    if distributed.rank() == 0:
        print(REPORT + json.dumps([peak, memory.estimate(setup).peak]), flush=True)


def measure(ranks: int, engine: str) -> tuple[float, float, float]:
    """Return the bytes, the estimated bytes, and the seconds per step."""
    launcher = f"-m picoverl.cli.torchrun --nproc_per_node={ranks} -m benchmarks.memory"
    settings = f"model_engine={engine} data.val_files=[] trainer.total_training_steps={STEPS}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher.split(), *settings.split()]
        command += [f"trainer.default_local_dir={folder}", "trainer.save_freq=-1"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()[1:]
    peak, estimate = json.loads(result.stdout.partition(REPORT)[2].splitlines()[0])
    return peak, estimate, statistics.median(json.loads(x)["timing_s/step"] for x in lines)


def main(rank_counts: list[int]) -> None:
    print("| ranks | `model_engine` | memory per rank | `--check` | step | against `ddp` |")
    print("|---|---|---|---|---|---|")
    for ranks in rank_counts:
        results = {engine: measure(ranks, engine) for engine in ("ddp", "dp")}
        for engine, (peak, estimate, seconds) in results.items():
            saving, slowdown = 1 - peak / results["ddp"][0], seconds / results["ddp"][2]
            against = ""
            if engine == "dp":
                against = f"{saving:.0%} less memory, {slowdown:.2f} of the time"
            print(
                f"| {ranks} | `{engine}` | {peak / 1e9:.2f} GB | {estimate / 1e9:.2f} GB "
                f"({estimate / peak - 1:+.0%}) | {seconds:.1f} s | {against} |",
                flush=True,
            )


if __name__ == "__main__":
    if any("=" in argument for argument in sys.argv[1:]):
        with distributed.exiting_together():
            one_rank(sys.argv[1:])
    else:
        main([int(argument) for argument in sys.argv[1:]] or [2, 4])
