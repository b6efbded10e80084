"""Measure how much there is to read: `python -m benchmarks.reading`.

It prints the size of each layer, and the files that one GRPO step of a tiny model enters.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import train_ppo
from benchmarks import long_jobs

ROOT = Path(train_ppo.__file__).parent
SOURCE = sorted([*ROOT.glob("*.py"), *ROOT.glob("picoverl/**/*.py")])


def layer_of(path: Path) -> str:
    parts = path.relative_to(ROOT).parts
    if len(parts) == 1:
        return "stage files"
    return {"extensions": "extensions", "cli": "commands"}.get(parts[1], "library")


def line_count(path: Path) -> int:
    return len(path.read_text().splitlines())


def layer_sizes() -> dict[str, int]:
    sizes: dict[str, int] = defaultdict(int)
    for path in SOURCE:
        sizes[layer_of(path)] += line_count(path)
    return sizes


def lines_of_one_step(root: Path) -> dict[Path, set[int]]:
    """Return the numbers of the lines that the second call of `Trainer.step` runs, by file."""
    source = {str(path) for path in SOURCE}
    lines: dict[Path, set[int]] = defaultdict(set)
    step = train_ppo.Trainer.step

    def trace(frame: Any, event: str, _: Any) -> Any:
        if frame.f_code.co_filename not in source:
            return None
        if event == "line":
            lines[Path(frame.f_code.co_filename)].add(frame.f_lineno)
        return trace

    def traced_step(trainer: train_ppo.Trainer, before: train_ppo.Progress) -> train_ppo.Progress:
        lines.clear()
        sys.settrace(trace)
        try:
            return step(trainer, before)
        finally:
            sys.settrace(None)

    long_jobs.save_model(root / "model")
    settings = """data.train_files=builtin:arithmetic data.train_batch_size=4 rollout.n=4
        actor.ppo_mini_batch_size=4 trainer.total_training_steps=2"""
    with mock.patch.object(train_ppo.Trainer, "step", traced_step):
        long_jobs.train(root, settings)
    return lines


def main(root: Path) -> None:
    for layer, size in layer_sizes().items():
        print(f"{layer}: {size:,} lines")
    lines = lines_of_one_step(root)
    for path in sorted(lines, key=lambda path: -len(lines[path])):
        print(f"{len(lines[path]):5} {path.relative_to(ROOT)}")
    total = sum(map(len, lines.values()))
    in_stages = sum(len(lines[path]) for path in lines if layer_of(path) == "stage files")
    print(f"One step runs {total} lines in {len(lines)} files.")
    print(f"{in_stages / total:.0%} of those lines are in the stage files.")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
