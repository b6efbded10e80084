"""best/: the model of the earliest validation with the best value of one metric."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from picoverl import distributed, files
from picoverl.errors import ConfigError, did_you_mean, notice
from picoverl.run import earlier
from picoverl.run.folder import RunFolder

KEY = "trainer.metric_for_best_model"
Export = Callable[[str, dict[str, str]], None]  # a folder's name, and further files for it


class BestModel:
    """Make it once the folder has begun, at `first_step`."""

    def __init__(
        self, metric: str, greater_is_better: bool, folder: RunFolder, first_step: int
    ) -> None:
        self.metric, self.sign = metric, 1 if greater_is_better else -1
        self.best = distributed.on_first_rank(lambda: self._so_far(folder, first_step))

    def _so_far(self, folder: RunFolder, first_step: int) -> dict[str, Any] | None:
        """One from another job, or by another metric, is moved aside."""
        path = folder.path / "best"
        if not path.exists():
            return None
        try:
            best: dict[str, Any] = json.loads((path / "best.json").read_text())
            value = folder.lines.get(best["step"], {}).get(self.metric)
            # A later step's is of this run too, which is about to get there again.
            if value == best["value"] or (0 < first_step <= best["step"] and value is None):
                return best
        except (OSError, ValueError, KeyError, TypeError):
            pass
        move_aside(path)
        return None

    def consider(self, step: int, metrics: dict[str, float], export: Export) -> None:
        if self.metric not in metrics:
            known = [name for name in metrics if name.startswith("val")]
            raise ConfigError(
                f"{KEY}: the validation has no {self.metric}.{did_you_mean(self.metric, known)} "
                f"It has {', '.join(known)}."
            )
        value = metrics[self.metric]
        rank = (self.sign * value, -step)
        is_better = not self.best or rank > (self.sign * self.best["value"], -self.best["step"])
        if is_better and math.isfinite(value):
            self.best = {"step": step, "value": value}
            export("best", {"best.json": json.dumps(self.best)})


def move_aside(path: Path) -> None:
    place = earlier.place_for(path) / path.name
    with files.writing(place):
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)
    notice(f"{path} is of an earlier job, and goes to {place}.")
