"""Collects a step's metrics and timings, and hands them to the run folder and the loggers."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from picoverl import distributed
from picoverl.metrics import perf, validation
from picoverl.metrics.console import Console
from picoverl.metrics.health import Health
from picoverl.metrics.loggers import Loggers
from picoverl.metrics.out_of_memory import advice_on_memory
from picoverl.metrics.timing import timing_with
from picoverl.metrics.validation import Record
from picoverl.protocols import Config
from picoverl.run import best
from picoverl.run.best import BestModel, Export
from picoverl.run.folder import RunFolder
from picoverl.settings import modes, schema


class Monitor:
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        steps: int,
        has_scores: bool,
        export: Export | None = None,
    ) -> None:
        self.export = export  # for the best model
        self.best: BestModel | None = None
        self.config, self.folder, self.steps = config, folder, steps
        self.has_scores = has_scores
        self.health = Health(config)
        self.metrics: dict[str, float] = {}
        self.samples: list[Record] = []
        self.loggers: Loggers | None = None
        self.open_phases: set[str] = set()

    @contextmanager
    def watching(self, first_step: int) -> Iterator[None]:
        values, is_first = schema.values(self.config), distributed.rank() == 0
        if (metric := values.get(best.KEY)) and not self.config.trainer.val_only:
            is_greater = values["trainer.greater_is_better"]
            self.best = BestModel(metric, is_greater, self.folder, first_step)
        self.loggers = Loggers(self.config, self.folder.path, first_step) if is_first else None
        is_shown = is_first and "console" in self.config.trainer.logger
        self.console = Console(is_shown, first_step, self.steps, self.has_scores)
        try:
            with timing_with(self.phase):
                yield
        finally:
            self.console.bar.close()
            if self.loggers:
                self.loggers.close()

    def add(self, metrics: Mapping[str, Any]) -> None:
        self.metrics |= {name: float(value) for name, value in metrics.items()}

    def add_validation(self, step: int, records: list[Record]) -> None:
        self.add(validation.metrics(records, self.config.rollout.val_kwargs.n))
        rows = validation.spread(self.config.trainer.log_val_generations, len(records))
        self.samples = [records[row] for row in rows]
        self.folder.write_validation(step, records)

    @contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """Adds its time to `timing_s/<name>`. The phases inside a `whole` one are not counted."""
        if name in self.open_phases:  # a caller times it already
            yield
            return
        self.console.bar.set_description_str(name)
        start, before = perf.now(), dict(self.metrics)
        self.open_phases.add(name)
        try:
            with advice_on_memory(name), torch.profiler.record_function(name):
                yield
        finally:
            self.open_phases.remove(name)
        if whole:
            self.metrics = before
        key = f"timing_s/{name}"
        self.metrics[key] = self.metrics.get(key, 0.0) + perf.now() - start

    def report(self, step: int) -> None:
        """Write and show what has been added since the last report."""
        metrics, samples = self.metrics, self.samples
        self.metrics, self.samples = {}, []
        is_training = "timing_s/step" in metrics
        if is_training:
            tokens = metrics.get("perf/total_num_tokens", 0)
            metrics |= perf.step_metrics(tokens, metrics["timing_s/step"])
        if is_training and modes.is_sft(self.config):
            metrics = _for_sft(metrics)
        if self.best and self.export and "timing_s/testing" in metrics:
            # Before the line is written, which tells a resumed run that this has been done.
            self.best.consider(step, metrics, self.export)
        self.folder.write_metrics(step, metrics)
        self.console.show(step, metrics, samples)
        if self.loggers:
            self.loggers.log(step, metrics, samples)
            for warning in self.health.warnings(metrics) if is_training else ():
                self.console.say(warning, sys.stderr)

    def summarise(self) -> None:
        self.console.summarise(list(self.folder.lines.values()), str(self.folder.path / "hf"))


def _for_sft(metrics: dict[str, float]) -> dict[str, float]:
    """Without those of scores, ratios and cut-off responses, of which it has none."""
    void = ("critic/", "reward/", "actor/pg_", "actor/ppo_kl", "response_length/clip_ratio")
    kept = {name: value for name, value in metrics.items() if not name.startswith(void)}
    return kept | {"train/loss": metrics["actor/pg_loss"]}
