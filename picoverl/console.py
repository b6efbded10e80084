"""A step's metrics and timings, and what rank 0 shows of them: a progress bar and a line a step."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from picoverl import distributed
from picoverl.errors import printable
from picoverl.out_of_memory import advice_on_memory

# A metric, its label and its format.
COLUMNS = (
    ("critic/score/mean", "score", "6.3f"),
    ("response_length/mean", "length", "6.1f"),
    ("actor/entropy", "entropy", "5.3f"),
    ("actor/grad_norm", "grad", "7.3f"),
    ("critic/vf_loss", "value loss", "7.4f"),
    ("rollout_corr/logprob_diff_max", "engine gap", "7.1e"),
    ("timing_s/step", "seconds", "5.1f"),
)


class Console:
    def __init__(self, enabled: bool, steps: int) -> None:
        self.enabled = enabled and distributed.rank() == 0
        self.steps = steps
        self.metrics: dict[str, float] = {}
        self.bar = tqdm(disable=True)

    @contextmanager
    def showing(self, first_step: int) -> Iterator[None]:
        """The progress bar, on a terminal."""
        hidden = not (self.enabled and sys.stderr.isatty())
        self.bar = tqdm(
            initial=first_step, total=self.steps, unit="step", leave=False, disable=hidden
        )
        with self.bar:
            yield

    def say(self, text: str) -> None:
        if self.enabled:
            self.bar.write(printable(text), file=sys.stdout)
            sys.stdout.flush()

    def add(self, metrics: Mapping[str, Any]) -> None:
        self.metrics |= {name: float(value) for name, value in metrics.items()}

    @contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """Adds its time to `timing_s/<name>`. The phases inside a `whole` one are not counted."""
        self.bar.set_description_str(name)
        start, before = time.perf_counter(), dict(self.metrics)
        with advice_on_memory(name):
            yield
        if whole:
            self.metrics = before
        key = f"timing_s/{name}"
        self.metrics[key] = self.metrics.get(key, 0.0) + time.perf_counter() - start

    def report(self, step: int) -> dict[str, float]:
        """Show what has been added since the last report, and return it."""
        metrics, self.metrics = self.metrics, {}
        cells = [f"{label} {metrics[key]:{form}}" for key, label, form in COLUMNS if key in metrics]
        cells += [f"{key} {x:.3f}" for key, x in metrics.items() if key.startswith("val-core/")]
        if cells:
            self.say(f"step {step:{len(str(self.steps))}}/{self.steps}  " + "  ".join(cells))
        self.bar.update(step - self.bar.n)
        return metrics
