"""Train the same model in picoverl and in TRL, and compare the curves: `make bench-learning`.

The task and its settings are those of examples/smaller_number.yaml. With the same seed, both
trainers get the same problems in the same order. No problem comes twice, so a step's score is
on problems that the model has not been trained on.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from matplotlib.figure import Figure

import config
from benchmarks.speed import trl_environment
from config import Config
from examples.smaller_number import problems
from picoverl.cli.results import Run

ARGUMENTS = """--config-path examples --config-name smaller_number model.dtype=float32
    rollout.name=hf data.custom_cls.path=null data.custom_cls.name=null data.val_files=null
    data.shuffle=false trainer.save_freq=-1"""
WINDOW = 5  # steps that are averaged, since one step has only 8 problems
TARGET = 0.9


class Curve(NamedTuple):
    """One run, with a value for each step."""

    score: list[float]
    well_formed: list[float]
    seconds: list[float]
    grad_norm: list[float]


def rows_for(cfg: Config, seed: int) -> list[dict[str, Any]]:
    """Return all of a run's problems, in order. No pair of numbers comes twice."""
    rows = problems(["train"])
    random.Random(seed).shuffle(rows)
    by_pair = {(row["smaller"], row["larger"]): row for row in rows}
    assert cfg.trainer.total_training_steps
    return list(by_pair.values())[: cfg.trainer.total_training_steps * cfg.data.train_batch_size]


def run(python: str, arguments: list[Any], environment: dict[str, str] | None = None) -> None:
    command = [python, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)


def with_picoverl(cfg: Config, seed: int, folder: Path, *changes: str) -> Curve:
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows_for(cfg, seed)))
    own = [
        f"data.train_files={data}",
        f"trainer.seed={seed}",
        f"trainer.default_local_dir={folder / 'run'}",
    ]
    run(sys.executable, ["train_ppo.py", *ARGUMENTS.split(), *own, *changes])
    result = Run.read(folder / "run", "")
    keys = ("critic/score/mean", "reward/well_formed/mean", "timing_s/step", "actor/grad_norm")
    return Curve(*(list(result.series(key).values()) for key in keys))


def with_trl(cfg: Config, seed: int, folder: Path, python: str, samples: Any = None) -> Curve:
    optim = cfg.actor.optim
    settings = {
        "seed": seed,
        "max_steps": cfg.trainer.total_training_steps,
        "per_device_train_batch_size": cfg.data.train_batch_size * cfg.rollout.n,
        "num_generations": cfg.rollout.n,
        "max_completion_length": cfg.data.max_response_length,
        "temperature": cfg.rollout.temperature,
        "loss_type": "dapo",  # its name for a mean over the batch's tokens
        "beta": cfg.actor.kl_loss_coef if cfg.actor.use_kl_loss else 0.0,
        "learning_rate": optim.lr,
        "lr_scheduler_type": optim.lr_scheduler_type,
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "adam_epsilon": optim.eps,
        "weight_decay": optim.weight_decay,
        "max_grad_norm": optim.clip_grad,
    }
    job = {"model": cfg.model.path, "rows": rows_for(cfg, seed), "settings": settings}
    job["samples"] = samples
    (folder / "job.json").write_text(json.dumps(job))
    run(python, ["-m", "benchmarks.trl_learning", folder], trl_environment())
    steps = json.loads((folder / "steps.json").read_text())
    return Curve(*([step[key] for step in steps] for key in Curve._fields))


def on_the_same_samples(cfg: Config, seed: int, folder: Path, python: str) -> None:
    """Train TRL on the samples that picoverl drew. That tells a different update from bad luck."""
    ours = with_picoverl(cfg, seed, folder, f"trainer.rollout_data_dir={folder}")
    samples = []
    for step in range(1, len(ours.score) + 1):
        lines = (folder / f"{step}.jsonl").read_text().splitlines()
        samples.append([json.loads(line)["response_ids"] for line in lines])
    theirs = with_trl(cfg, seed, folder, python, samples)
    print("| step | picoverl's gradient norm | TRL's |\n|---|---|---|")
    for step, norms in enumerate(zip(ours.grad_norm, theirs.grad_norm, strict=True), start=1):
        print(f"| {step} | {norms[0]:.3f} | {norms[1]:.3f} |")


def smoothed(values: list[float]) -> np.ndarray:
    """Return, for each step, the mean over the window of steps that ends there."""
    ends = range(1, len(values) + 1)
    return np.array([np.mean(values[max(0, end - WINDOW) : end]) for end in ends])


def time_to_target(curve: Curve) -> str:
    for step, score in enumerate(smoothed(curve.score), start=1):
        if step >= WINDOW and score >= TARGET:
            return f"{sum(curve.seconds[:step]):.0f} s (step {step})"
    return "never"


def print_table(curves: dict[str, list[Curve]]) -> None:
    def print_row(label: str, cells: list[str]) -> None:
        print(f"| {' | '.join([label, *cells])} |")

    def over_seeds(values: list[float]) -> str:
        return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    def print_window(field: str, end: int) -> None:
        cells = []
        for runs in curves.values():
            cells.append(over_seeds([smoothed(getattr(each, field))[end - 1] for each in runs]))
        print_row(f"{field.replace('_', ' ')}, steps {end - WINDOW + 1} to {end}", cells)

    print_row("", list(curves))
    print_row("---", ["---"] * len(curves))
    steps = len(curves["picoverl"][0].score)
    for end in range(WINDOW, steps + 1, WINDOW):
        print_window("score", end)
    for end in (WINDOW, steps):
        print_window("well_formed", end)
    times = [", ".join(map(time_to_target, runs)) for runs in curves.values()]
    print_row(f"time to a score of {TARGET}, by seed", times)


def draw(curves: dict[str, list[Curve]], path: Path) -> None:
    """Draw each trainer's mean over the seeds as a line, and their range as a band."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for index, (name, runs) in enumerate(curves.items()):
        scores = np.array([smoothed(each.score) for each in runs])
        steps = np.arange(1, scores.shape[1] + 1)
        seconds = np.cumsum([each.seconds for each in runs], axis=1).mean(0)
        for axes, x in ((by_step, steps), (by_time, seconds)):
            axes.plot(x, scores.mean(0), color=f"C{index}", label=name)
            axes.fill_between(x, scores.min(0), scores.max(0), color=f"C{index}", alpha=0.15, lw=0)
    by_step.set(xlabel="step", ylabel="right answers to new problems")
    by_time.set(xlabel="seconds of training")
    by_step.legend(frameon=False, loc="lower right")
    for axes in (by_step, by_time):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main(
    trl_python: str = ".venv-trl/bin/python",
    picture: Path = Path("learning.svg"),
    seeds: tuple[int, ...] = (0, 1, 2),
    same_samples: bool = False,
) -> None:
    """Train in both trainers, print the table of docs/benchmarks.md, and draw the curves.

    Args:
        trl_python: The interpreter of an environment with TRL. `make bench-learning` builds one.
        picture: The SVG file to write. The README shows docs/learning.svg.
        seeds: One run of each trainer for each.
        same_samples: Only compare the trainers' gradient norms, on the first seed's samples.
    """
    cfg = config.from_command_line(ARGUMENTS.split()).config
    if same_samples:
        with tempfile.TemporaryDirectory() as folder:
            on_the_same_samples(cfg, seeds[0], Path(folder), trl_python)
        return

    curves: dict[str, list[Curve]] = {"picoverl": [], "TRL": []}
    for seed in seeds:  # the trainers alternate, so that a change in the machine's speed meets both
        with tempfile.TemporaryDirectory() as folder:
            curves["TRL"].append(with_trl(cfg, seed, Path(folder), trl_python))
            curves["picoverl"].append(with_picoverl(cfg, seed, Path(folder)))
        print(f"Seed {seed} is done.", file=sys.stderr)
    print_table(curves)
    draw(curves, picture)


if __name__ == "__main__":
    tyro.cli(main)
