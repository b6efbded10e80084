"""Train with TRL's GRPOTrainer for `benchmarks.learning`. It runs in TRL's own environment."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.trl_side import now
from examples.smaller_number import compute_score


class Recorder(transformers.TrainerCallback):
    """Scores the samples, and keeps each step's means and time."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def reward(
        self, completions: list[str], smaller: list[str], larger: list[str], **_: Any
    ) -> list[float]:
        results = list(map(compute_score, completions, smaller, larger))
        for key in results[0]:
            self.steps[-1][key] = statistics.fmean(result[key] for result in results)
        return [result["score"] for result in results]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({})
        self.start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps[-1]["seconds"] = now() - self.start


def force_samples(trainer: Any, samples: list[list[list[int]]]) -> None:
    """Have the trainer take these token ids, a list for each step, in place of its own samples."""
    steps = iter(samples)

    def generate(input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.cat([input_ids, input_ids.new_tensor(next(steps))], dim=1)

    trainer.model.generate = generate


def main(folder: Path) -> None:
    """Read job.json in the folder, and write steps.json there."""
    job = json.loads((folder / "job.json").read_text())
    settings = trl.GRPOConfig(
        str(folder),
        **job["settings"],
        shuffle_dataset=False,
        bf16=False,
        pad_to_multiple_of=None,  # on some GPUs its default pads these short rows to 256 tokens
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    recorder = Recorder()
    data = datasets.Dataset.from_list(job["rows"])
    trainer = trl.GRPOTrainer(job["model"], recorder.reward, settings, data, callbacks=[recorder])
    if job["samples"]:
        force_samples(trainer, job["samples"])
    trainer.train()
    for step, logged in zip(recorder.steps, trainer.state.log_history, strict=False):
        step["grad_norm"] = logged["grad_norm"]
    (folder / "steps.json").write_text(json.dumps(recorder.steps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
