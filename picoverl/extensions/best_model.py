"""trainer.metric_for_best_model: keep the model with the best validation so far in best/.

best/best.json holds that validation's step and value. On a tie, the earlier step wins.
"""

import json
import math
from pathlib import Path
from typing import Any

from picoverl import distributed, files
from picoverl.errors import ConfigError, did_you_mean, notice
from picoverl.run import earlier
from picoverl.run.folder import RunFolder
from train_ppo import Trainer


def export_if_best(trainer: Trainer) -> None:
    """Export the actor if the validation that was just added to the log is the best so far.

    Call this before the log's report, which tells a resumed run that the validation is done.
    """
    cfg, metrics = trainer.config.trainer, trainer.log.metrics
    metric = str(cfg.metric_for_best_model)
    if metric not in metrics:
        known = [name for name in metrics if name.startswith("val")]
        raise ConfigError(
            f"trainer.metric_for_best_model: the validation has no {metric}."
            f"{did_you_mean(metric, known)} It has {', '.join(known)}."
        )
    step, value = trainer.progress.step, metrics[metric]
    if not math.isfinite(value):
        return

    best = distributed.on_first_rank(lambda: _read_record(trainer.folder.path / "best"))
    if best is None:
        is_better = True
    elif value == best["value"]:
        is_better = step < best["step"]  # possible after resuming from an earlier checkpoint
    elif cfg.greater_is_better:
        is_better = value > best["value"]
    else:
        is_better = value < best["value"]
    if is_better:
        trainer.export("best", {"best.json": json.dumps({"step": step, "value": value})})


def archive_if_from_another_job(folder: RunFolder, first_step: int) -> None:
    """Move best/ to earlier/, unless this run chose it by this metric. Only rank 0 calls this."""
    path = folder.path / "best"
    if not path.exists():
        return
    best = _read_record(path)
    if best:
        metric = str(folder.config.trainer.metric_for_best_model)
        logged_value = folder.lines.get(best["step"], {}).get(metric)
        # A resumed run has dropped the metrics of the steps that it is about to run again.
        will_be_run_again = logged_value is None and 0 < first_step <= best["step"]
        if logged_value == best["value"] or will_be_run_again:
            return

    destination = earlier.archive_for(path) / path.name
    with files.writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)
    notice(f"{path} is from an earlier job, and is moved to {destination}.")


def _read_record(model: Path) -> dict[str, Any] | None:
    """Return the content of best.json, or None if that is missing or damaged."""
    try:
        record = json.loads((model / "best.json").read_text())
        return {"step": int(record["step"]), "value": float(record["value"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None
