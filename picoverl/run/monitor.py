"""Collects a step's metrics and timings, and hands them to the run folder and the loggers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from picoverl import distributed
from picoverl.metrics import timing
from picoverl.metrics import validation
from picoverl.metrics.loggers import Console
from picoverl.metrics.loggers import Loggers
from picoverl.metrics.timing import with_memory_advice
from picoverl.metrics.timing import timing_with
from picoverl.metrics.validation import Record
from picoverl.extensions import best_model
from picoverl.extensions.best_model import BestModel, Export
from picoverl.run.folder import RunFolder
from picoverl.extensions.sft import settings
from picoverl.settings import schema

from collections import deque
from collections.abc import Iterator
from typing import Protocol

import torch

from picoverl import distributed
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config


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
        if (metric := values.get(best_model.KEY)) and not self.config.trainer.val_only:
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
        rows = summaries.evenly_spaced(self.config.trainer.log_val_generations, len(records))
        self.samples = [records[row] for row in rows]
        self.folder.write_validation(step, records)

    @contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """Adds its time to `timing_s/<name>`. The phases inside a `whole` one are not counted."""
        if name in self.open_phases:  # a caller times it already
            yield
            return
        self.console.bar.set_description_str(name)
        start, before = timing.now(), dict(self.metrics)
        self.open_phases.add(name)
        try:
            with with_memory_advice(name), torch.profiler.record_function(name):
                yield
        finally:
            self.open_phases.remove(name)
        if whole:
            self.metrics = before
        key = f"timing_s/{name}"
        self.metrics[key] = self.metrics.get(key, 0.0) + timing.now() - start

    def report(self, step: int) -> None:
        """Write and show what has been added since the last report."""
        metrics, samples = self.metrics, self.samples
        self.metrics, self.samples = {}, []
        is_training = "timing_s/step" in metrics
        if is_training:
            tokens = metrics.get("perf/total_num_tokens", 0)
            metrics |= timing.step_metrics(tokens, metrics["timing_s/step"])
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



STEPS = 3  # in a row, since any one step may be unlucky




class Health:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.recent: deque[set[str]] = deque(maxlen=STEPS)
        self.said: set[str] = set()
        self.first_entropy: float | None = None

    def warnings(self, metrics: dict[str, float]) -> list[str]:
        """What is new, given one more training step."""
        self.recent.append(set(self._signs(metrics)))
        lasting = set.intersection(*self.recent) if len(self.recent) == STEPS else set()
        new = sorted(lasting - self.said)
        self.said |= lasting
        return [f"warning: for {STEPS} steps, {words}" for words in new]

    def _signs(self, metrics: dict[str, float]) -> Iterator[str]:
        config = self.config  # a fork may leave out any of the metrics
        if config.uses_task_rewards and metrics.get("critic/score/equal_groups") == 1:
            yield (
                "every group's rewards have been equal, so there is nothing to learn from. Check "
                "the scorer, or use prompts that the model sometimes gets right."
            )
        is_builtin = all(name.startswith("builtin:") for name in config.data.train_files)
        may_be_cut = config.rollout.ignore_eos or is_builtin  # their limits are short on purpose
        is_mostly_cut = metrics.get("response_length/clip_ratio", 0) > 0.5
        if is_mostly_cut and config.uses_task_rewards and not may_be_cut:
            yield "most responses have been cut off. Raise data.max_response_length."

        dtypes = {distributed.dtype_of(each) for each in (config.model.dtype, config.rollout.dtype)}
        rounding = 0.005 if dtypes == {torch.float32} else 0.15
        if metrics.get("rollout_corr/logprob_diff_mean", 0) > rounding:
            yield (
                "the engine's and the trainer's log-probabilities have been further apart than "
                "rounding explains. Try model.dtype=float32, or algorithm.rollout_correction."
            )
        if (entropy := metrics.get("actor/entropy")) is None:
            return
        self.first_entropy = entropy if self.first_entropy is None else self.first_entropy
        if entropy < max(0.01, min(0.1, self.first_entropy / 10)):
            yield (
                "the entropy has been near 0: it has collapsed, and the samples hardly differ. "
                "Lower actor.optim.lr, or raise actor.entropy_coeff or actor.clip_ratio_high."
            )
