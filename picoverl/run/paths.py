"""Keep a job from writing over another run's files, or over its own inputs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from picoverl.run import earlier
from picoverl.run.identity import is_in
from picoverl.run.resume import KEY
from picoverl.run.saved import identify
from picoverl.settings import schema, secrets

if TYPE_CHECKING:
    from config import TrainerConfig
    from picoverl.settings.loader import Command

SAMPLE_FOLDERS = {"rollout_data_dir": "rollouts", "validation_data_dir": "validation"}
MODEL_KEYS = ("*model.*path", "*.model_path")


def problems(command: Command) -> Iterator[str]:
    trainer = command.config.trainer
    for key in sample_folders_of_other_runs(trainer):
        if key in command.typed:
            yield f"{key} names the folder that another run writes its samples to. Name a new one."

    if not trainer.default_local_dir or trainer.val_only:
        return
    folder = _resolved(trainer.default_local_dir)
    outputs = [folder / name for name in earlier.MODELS]
    for key, value in schema.values(command.config).items():
        names_model = isinstance(value, str) and is_in(key, MODEL_KEYS)
        if names_model and any(map(_resolved(value).is_relative_to, outputs)):
            yield (
                f"{key} is {value}, which this run would replace with its own result. "
                f"Choose another {KEY}."
            )
            return


def sample_folders_of_other_runs(trainer: TrainerConfig) -> dict[str, Path]:
    """Return, by key, a subfolder to use in place of each sample folder that another run has.

    A job gets such folders from that run's config.yaml, when it repeats the run or branches off it.
    """
    found = {}
    for name, usual_subfolder in SAMPLE_FOLDERS.items():
        if not getattr(trainer, name):
            continue
        samples = _resolved(getattr(trainer, name))
        for run in _other_runs(trainer, samples):
            stored = identify(run).settings().get("trainer", {}).get(name)
            stored = secrets.from_environment(stored or "")
            if not stored or _resolved(stored) != samples:
                continue
            found[f"trainer.{name}"] = Path(usual_subfolder)
            if samples.is_relative_to(run):
                found[f"trainer.{name}"] = samples.relative_to(run)
    return found


def _other_runs(trainer: TrainerConfig, samples: Path) -> list[Path]:
    """Return the runs around a sample folder, and the one that the job branches off."""
    candidates = [samples, *samples.parents]
    if trainer.resume_mode == "resume_path" and trainer.resume_from_path:
        named = _resolved(trainer.resume_from_path)
        candidates += [named, named.parent]
    own_folder = None
    if trainer.default_local_dir:
        own_folder = _resolved(trainer.default_local_dir)
    runs = [path for path in candidates if (path / "metrics.jsonl").is_file()]
    return [run for run in runs if run != own_folder]


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()
