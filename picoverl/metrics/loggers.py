"""Show metrics on the console, in TensorBoard and in Weights & Biases."""

from __future__ import annotations

import importlib.util
import os
import re
import signal
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from picoverl.errors import ConfigError, first_line, notice, printable, unless_closed
from picoverl.metrics import validation
from picoverl.metrics.summaries import Record
from picoverl.redaction import redact
from picoverl.settings import secrets

if TYPE_CHECKING:
    from config import Config


# The console


class Column(NamedTuple):
    metric: str
    heading: str
    width: int
    format: str


SCORE = "critic/score/mean"
COLUMNS = (
    Column(SCORE, "score", 7, ".3f"),
    Column("train/loss", "loss", 7, ".3f"),
    Column("response_length/mean", "length", 7, ".1f"),
    Column("actor/entropy", "entropy", 7, ".3f"),
    Column("actor/grad_norm", "grad", 8, ".3f"),
    Column("critic/vf_loss", "vf loss", 8, ".4f"),
    Column("distillation/kl", "teacher", 7, ".3f"),
    Column("rollout_corr/logprob_diff_max", "gap", 8, ".1e"),
    Column("timing_s/step", "seconds", 7, ".1f"),
)


class Console:
    """Prints a table with a row for each step. On a terminal it also shows a progress bar."""

    def __init__(self, enabled: bool, first_step: int, steps: int, has_scores: bool) -> None:
        self.enabled = enabled
        self.steps = steps
        self.has_scores = has_scores  # false for SFT, and for distillation without a scorer
        self.columns: list[Column] = []  # those that any step has had
        self.bar = tqdm(
            initial=first_step,
            total=steps,
            leave=False,
            disable=not (enabled and steps and sys.stderr.isatty()),
            bar_format="{desc:<14} {bar} {n}/{total}, {remaining} left",
        )

    def say(self, text: str) -> None:
        if self.enabled:
            with unless_closed(sys.stdout):
                self.bar.write(printable(text), file=sys.stdout)

    def warn(self, text: str) -> None:
        """Print to standard error, even if the console logger is off."""
        with unless_closed(sys.stderr):
            self.bar.write(printable(text), file=sys.stderr)

    def show(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        label = f"step {step:{len(str(self.steps))}}/{self.steps}"
        if "timing_s/step" in metrics:
            self._show_row(label, metrics)
            self.bar.update(step - self.bar.n)
        if "timing_s/testing" in metrics:
            self._show_validation(label, metrics)
        for sample in samples:
            score = sample["outcome"] if sample["score"] is None else f"{sample['score']:.3g}"
            self.say(f"  {sample['input']!r}\n    -> {sample['output']!r} ({score})")

    def _show_row(self, label: str, metrics: dict[str, float]) -> None:
        """Print a step's row. A column that it lacks stays in place, with a dash."""
        wanted = {*metrics, *(column.metric for column in self.columns)}
        if not self.has_scores:
            wanted.discard(SCORE)
        columns = [column for column in COLUMNS if column.metric in wanted]
        if columns != self.columns:
            headings = [column.heading.rjust(column.width) for column in columns]
            self.say("  ".join([" " * len(label), *headings]))
            self.columns = columns

        cells = [label]
        for column in columns:
            value = metrics.get(column.metric)
            text = "-" if value is None else format(value, column.format)
            cells.append(text.rjust(column.width))
        self.say("  ".join(cells))

    def _show_validation(self, label: str, metrics: dict[str, float]) -> None:
        for result in validation.results(metrics):
            text = f"{label}  {result.source}: {self._describe(result)}"
            if self.has_scores:
                outcomes = [f"{count} {name}" for name, count in result.counts.items() if count]
                text += "; " + ", ".join(outcomes).replace("_", " ")
            self.say(text)
        if "val/loss" in metrics:
            self.say(f"{label}  validation loss: {metrics['val/loss']:.3f}")

    def summarise(self, lines: list[dict[str, Any]], model_path: Path) -> None:
        """Print the first and the last of each score, given the lines of metrics.jsonl."""
        titles = {"val/loss": "Validation loss", "train/loss": "Training loss"}
        if self.has_scores:
            titles = {SCORE: "Training score", **titles}
        series = defaultdict(list)
        for line in lines:
            for result in validation.results(line):
                series[result.source].append(f"{self._describe(result)} at step {line['step']}")
            for metric, title in titles.items():
                if line.get(metric) is not None:
                    series[title].append(f"{line[metric]:.3f} at step {line['step']}")

        self.say("")
        for title, entries in series.items():
            if len(entries) == 1:
                self.say(f"{title}: {entries[0]}")
            else:
                self.say(f"{title}: {entries[0]} -> {entries[-1]}")
        self.say(f"The model is in {model_path}")

    def _describe(self, result: validation.Result) -> str:
        parts = []
        if self.has_scores and result.interval:
            low, high = result.interval
            parts.append(f"{result.mean:.3f} ({low:.3f} to {high:.3f})")
        elif self.has_scores:
            parts.append(f"{result.mean:.3f}")
        if self.has_scores and result.unscored:
            parts.append(f"without {result.unscored} unscored")
        if result.teacher_kl is not None:
            parts.append(f"KL to the teacher {result.teacher_kl:.3f}")
        return ", ".join(parts)


# The other loggers

SAMPLE_FIELDS = ("input", "output", "score")
SECONDS_TO_UPLOAD = 60.0  # at the end of a run, which holds its GPUs meanwhile


class TensorBoard:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        path = os.environ.get("TENSORBOARD_DIR") or str(folder / "tensorboard")
        # purge_step hides what an earlier job logged for the steps that this one runs again.
        self.writer = SummaryWriter(path, purge_step=first_step + 1 if first_step else 0)

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        paragraphs = []
        for sample in samples:
            for name in SAMPLE_FIELDS:
                paragraphs.append(f"{name}: {sample[name]}")
        if paragraphs:
            # Indented text is shown as code, so a response is not rendered as Markdown.
            indented = "    " + re.sub("\r\n?|\n", "\n    ", "\n\n".join(paragraphs))
            self.writer.add_text("val/generations", indented, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class Wandb:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        import wandb

        id_file = folder / "wandb_id"  # a resumed run reuses the id, and so stays one run
        if first_step == 0 or not id_file.exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        self.make_table = wandb.Table
        # By itself, wandb would record the command line, the console and uncommitted changes.
        settings = wandb.Settings(
            silent=True,
            console="off",
            x_disable_meta=True,
            disable_git=True,
            save_code=False,
            login_timeout=30,
            init_timeout=60,
        )
        if hasattr(settings, "finish_timeout"):  # older releases can only wait without limit
            limit = os.environ.get("WANDB_FINISH_TIMEOUT", SECONDS_TO_UPLOAD)
            settings.finish_timeout = float(limit)
            settings.finish_timeout_raises = True  # or `silent` would hide that it gave up
        self.exit_status = 0
        self.run = wandb.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            config=secrets.safe_tree(config),
            dir=folder,
            id=id_file.read_text(),
            resume="allow",
            settings=settings,
        )
        # wandb's own step counter cannot go back, but a resumed run's steps do.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        entries: dict[str, Any] = {"step": step, **metrics}
        if samples:
            rows = [[sample["input"], sample["output"], sample["score"]] for sample in samples]
            entries["val/generations"] = self.make_table(columns=list(SAMPLE_FIELDS), data=rows)
        self.run.log(entries)

    def close(self) -> None:
        self.run.finish(exit_code=self.exit_status)


# The classes that trainer.logger can name. To add one, give it the three methods of those above.
# If it has an attribute `exit_status`, that is set before `close`.
KINDS: dict[str, Callable[[Config, Path, int], Any]] = {
    "tensorboard": TensorBoard,
    "wandb": Wandb,
}


def problems(names: tuple[str, ...]) -> Iterator[str]:
    """Yield a message for each chosen logger whose class or package is missing."""
    for name in names:
        if name != "console" and name not in KINDS:
            yield f"trainer.logger: {name} is not in loggers.KINDS. Add its class, or drop it."
        if name in ("tensorboard", "wandb") and importlib.util.find_spec(name) is None:
            yield f"trainer.logger: {name} is not installed. Run `pip install {name}`, or drop it."


def _exit_status(error: BaseException | None) -> int:
    """Return the status with which this exception ends the program."""
    if error is None:
        return 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0  # after a signal, 128 plus its number
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return 2 if isinstance(error, ConfigError) else 1


class Loggers:
    """The loggers that trainer.logger names. A logger that fails is reported once and dropped."""

    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        self.active: dict[str, Any] = {}
        for name in dict.fromkeys(config.trainer.logger):
            if name in KINDS:
                with self._dropped_on_failure(name):
                    self.active[name] = KINDS[name](config, folder, first_step)

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        for name, logger in list(self.active.items()):
            with self._dropped_on_failure(name):
                logger.log(step, metrics, redact(samples, is_data=True))

    def close(self, error: BaseException | None = None) -> None:
        """Close the loggers, given the exception that ends the run, if any."""
        for name, logger in list(self.active.items()):
            with self._dropped_on_failure(name):
                if hasattr(logger, "exit_status"):
                    logger.exit_status = _exit_status(error)
                logger.close()

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.active.pop(name, None)
            notice(
                f"warning: the logger {name} failed, and is off from here on: "
                f"{first_line(error)}. metrics.jsonl still gets everything."
            )
