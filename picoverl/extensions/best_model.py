"""trainer.metric_for_best_model: keep the model with the best validation so far in best/.

best/best.json holds that validation's step and value, and best/criterion.json what it was judged
by. On a tie, the earlier step wins.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from picoverl import distributed, files
from picoverl.errors import ConfigError, did_you_mean, notice
from picoverl.metrics import validation
from picoverl.run import earlier, history
from picoverl.run.checkpoints import Checkpoint
from picoverl.run.folder import RunFolder
from picoverl.run.identity import is_in

if TYPE_CHECKING:
    from config import Config, TrainerConfig
    from train_ppo import Trainer

KEY = "trainer.metric_for_best_model"
RECORD = "best.json"
CRITERION = "criterion.json"
# A kill loses the steps after the newest checkpoint. If the best model is among those, this folder
# holds the best one up to the checkpoint.
PREVIOUS = "previous_best"

# Patterns for the metrics whose direction is certain. Only a name's end counts, since a data source
# or a scorer's key can be called anything.
HIGHER = r"(.*/)?((reward|acc|accuracy)(/mean@\d+|/ci95_low|/ci95_high)?|pass@\d+|count/right)"
LOWER = r"(.*/)?((loss|teacher_kl)(/mean@\d+)?|count/wrong)"


def greater_is_better(cfg: TrainerConfig) -> bool | None:
    """Return the metric's direction, or None if the user must give it."""
    if cfg.greater_is_better is not None:
        return cfg.greater_is_better
    if re.fullmatch(HIGHER, str(cfg.metric_for_best_model)):
        return True
    if re.fullmatch(LOWER, str(cfg.metric_for_best_model)):
        return False
    return None


def problems(config: Config) -> Iterator[str]:
    """Yield what is wrong with the metric, as far as that shows before a validation."""
    if config.trainer.val_only:
        return
    metric, n = str(config.trainer.metric_for_best_model), config.rollout.val_kwargs.n
    name, _, samples = metric.rpartition("/mean@")
    if config.is_sft and metric != "val/loss":
        yield f"{KEY}: the validation of SFT has no {metric}. Use val/loss."
    elif not config.is_sft and metric == "val/loss":
        yield f"{KEY}: only SFT has val/loss. Use val-core/<data source>/reward/mean@{n}."
    elif name and samples != str(n):
        yield f"{KEY}: rollout.val_kwargs.n is {n}, so there is no {metric}. Use {name}/mean@{n}."
    elif greater_is_better(config.trainer) is None:
        yield (
            f"{KEY}: the name {metric} does not say whether a higher value is better. "
            "Set trainer.greater_is_better to true or false."
        )


# After a validation


def export_if_best(trainer: Trainer) -> None:
    """Export the actor if the validation that was just added to the log is the best so far.

    Call this before the log's report, which tells a resumed run that the validation is done.
    """
    folder, step = trainer.folder, trainer.progress.step
    value = _value(trainer.config.trainer, trainer.log.metrics, step)
    is_best = False
    if math.isfinite(value):
        is_best = distributed.on_first_rank(lambda: _make_way_if_better(value, folder))
    if is_best:
        criterion = distributed.on_first_rank(lambda: _criterion(folder))
        record = {"step": step, "value": value}
        trainer.export("best", {RECORD: json.dumps(record), CRITERION: json.dumps(criterion)})
    if trainer.is_finished() and folder.is_writer:
        _delete(folder.path / PREVIOUS)


def _value(cfg: TrainerConfig, metrics: dict[str, float], step: int) -> float:
    """Return the metric's value, or NaN if samples that could not be scored are missing from it."""
    metric = str(cfg.metric_for_best_model)
    for result in validation.results(metrics):
        is_its_source = metric.partition("/")[2].startswith(f"{result.source}/")
        if is_its_source and result.unscored:
            notice(
                f"Step {step} is no candidate for best/: {result.unscored} validation samples "
                "could not be scored. reward.error_score and timeout_score would count them."
            )
            return math.nan
    if metric not in metrics:
        known = [name for name in metrics if name.startswith("val")]
        raise ConfigError(
            f"{KEY}: the validation has no {metric}.{did_you_mean(metric, known)} "
            f"It has {', '.join(known)}."
        )
    return metrics[metric]


def _make_way_if_better(value: float, folder: RunFolder) -> bool:
    """Return whether `value` beats best/. If so, keep that model while a resume could need it."""
    model = folder.path / "best"
    if not model.exists():
        return True
    best = _read(model / RECORD)
    if not _is_record(best):  # this is not a model that the run has chosen
        _set_aside(model, "was not chosen by this run")
        return True
    sign = 1 if greater_is_better(folder.config.trainer) else -1
    if sign * value <= sign * best["value"]:
        return False
    if folder.saved_step >= max(1, best["step"]):  # a checkpoint has followed that model
        _delete(folder.path / PREVIOUS)
        _move(model, folder.path / PREVIOUS)
    return True


def _criterion(folder: RunFolder) -> dict[str, Any]:
    cfg = folder.config.trainer
    return {
        "metric": cfg.metric_for_best_model,
        "greater_is_better": greater_is_better(cfg),
        "validation": history.History.read(folder.path).validation,
    }


# At the start of a job


def review(folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    """Set best/ aside, unless this job's validations can compete with it. Rank 0 calls this."""
    model, previous = folder.path / "best", folder.path / PREVIOUS
    if model.exists() and not _is_in_metrics(model, folder):
        _set_aside(model, "is from steps that this job does not continue")
    if not model.exists() and _is_in_metrics(previous, folder):
        _move(previous, model)
    _delete(previous)
    if not model.exists() or not folder.config.trainer.metric_for_best_model:
        return

    if not (model / CRITERION).exists() and _has_same_criterion(checkpoint, folder):
        files.write_lines(model / CRITERION, [json.dumps(_criterion(folder))])
    if _read(model / CRITERION) != _criterion(folder):
        _set_aside(model, "was chosen by another metric, direction or validation")


def _is_in_metrics(model: Path, folder: RunFolder) -> bool:
    """Return whether the metrics that this job has kept hold the model's validation."""
    best = _read(model / RECORD)
    if not _is_record(best):
        return False
    line = folder.lines.get(best["step"], {})
    return any(name.startswith("val") and line[name] == best["value"] for name in line)


def _has_same_criterion(checkpoint: Checkpoint | None, folder: RunFolder) -> bool:
    """Compare settings alone, for the best/ of version 0.1.0, which recorded no criterion."""
    if checkpoint is None:
        return False
    changed = checkpoint.identity.differences_in_results(folder.identity)
    if any(is_in(key, (KEY, *history.VALIDATION)) for key in changed):
        return False
    direction = checkpoint.settings.get("trainer.greater_is_better")
    return direction in (None, greater_is_better(folder.config.trainer))


# Files


def _read(path: Path) -> Any:
    """Return the content of a JSON file, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None


def _is_record(best: Any) -> bool:
    if not isinstance(best, dict):
        return False
    return isinstance(best.get("step"), int) and isinstance(best.get("value"), int | float)


def _set_aside(model: Path, reason: str) -> None:
    destination = earlier.archive_for(model) / model.name
    _move(model, destination)
    notice(f"{model} {reason}, and is moved to {destination}.")


def _move(model: Path, destination: Path) -> None:
    with files.writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        model.rename(destination)


def _delete(model: Path) -> None:
    if model.exists():
        files.delete(model)
