"""TensorBoard and Weights & Biases. One that fails is reported once and dropped."""

from __future__ import annotations

import importlib.util
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from picoverl.errors import first_line, notice
from picoverl.metrics.validation import Record
from picoverl.settings import schema

import sys
from typing import Any

from tqdm import tqdm

from picoverl.errors import printable, unless_closed
from picoverl.metrics import validation
from picoverl.metrics.validation import Record, Result
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

SCORE = "critic/score/mean"
# A metric, its heading and its format.
COLUMNS = (
    (SCORE, "score", "7.3f"),
    ("train/loss", "loss", "7.3f"),
    ("response_length/mean", "length", "7.1f"),
    ("actor/entropy", "entropy", "7.3f"),
    ("actor/grad_norm", "grad", "8.3f"),
    ("critic/vf_loss", "vf loss", "8.4f"),
    ("distillation/kl", "teacher", "7.3f"),
    ("rollout_corr/logprob_diff_max", "gap", "8.1e"),
    ("timing_s/step", "seconds", "7.1f"),
)
BAR = "{desc:<14} {bar} {n}/{total}, {remaining} left"


class Console:
    """Piped to a file, it writes the same lines without the bar."""

    def __init__(self, enabled: bool, first_step: int, steps: int, has_scores: bool) -> None:
        """A run that only distils may have no scorer, and then its scores mean nothing."""
        self.enabled, self.steps, self.has_scores = enabled, steps, has_scores
        hidden = not (enabled and steps and sys.stderr.isatty())
        self.bar = tqdm(
            initial=first_step, total=steps, leave=False, disable=hidden, bar_format=BAR
        )
        self.columns: list[tuple[str, str, str]] = []

    def say(self, text: str, file: Any = None) -> None:
        if self.enabled or file:  # a warning is shown in any case
            with unless_closed(file := file or sys.stdout):
                self.bar.write(printable(text), file=file)

    def show(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        label = f"step {step:{len(str(self.steps))}}/{self.steps}"
        if "timing_s/step" in metrics:
            columns = [each for each in COLUMNS if each[0] in metrics]
            columns = [each for each in columns if self.has_scores or each[0] != SCORE]
            if columns != self.columns:
                headings = (f"{name:>{form.split('.')[0]}}" for _, name, form in columns)
                self.say("  ".join([" " * len(label), *headings]))
                self.columns = columns
            self.say("  ".join([label, *(f"{metrics[key]:{form}}" for key, _, form in columns)]))
            self.bar.update(step - self.bar.n)
        for result in validation.results(metrics):
            counts = (f"{n} {name.replace('_', ' ')}" for name, n in result.counts.items() if n)
            outcomes = f"; {', '.join(counts)}" if self.has_scores else ""
            self.say(f"{label}  {result.source}: {self._in_words(result)}{outcomes}")
        if "val/loss" in metrics:
            self.say(f"{label}  validation loss: {metrics['val/loss']:.3f}")
        for sample in samples:
            self.say(f"  {sample['input']!r}\n    -> {sample['output']!r} ({sample['score']:.3g})")

    def summarise(self, lines: list[dict[str, Any]], model: str) -> None:
        """`lines` are those of metrics.jsonl."""
        series: dict[str, list[str]] = {}
        for line in lines:
            found = [(each.source, self._in_words(each)) for each in validation.results(line)]
            if self.has_scores and line.get(SCORE) is not None:
                found.append(("Training score", f"{line[SCORE]:.3f}"))
            losses = {
                "Validation loss": line.get("val/loss"),
                "Training loss": line.get("train/loss"),
            }
            found += [(name, f"{loss:.3f}") for name, loss in losses.items() if loss is not None]
            for name, score in found:
                series.setdefault(name, []).append(f"{score} at step {line['step']}")
        self.say("")
        for name, scores in series.items():
            self.say(f"{name}: {' -> '.join(dict.fromkeys([scores[0], scores[-1]]))}")
        self.say(f"The model is in {model}")

    def _in_words(self, result: Result) -> str:
        words = []
        if self.has_scores:
            band = " ({:.3f} to {:.3f})".format(*result.interval) if result.interval else ""
            words.append(f"{result.mean:.3f}{band}")
        if result.teacher_kl is not None:
            words.append(f"KL to the teacher {result.teacher_kl:.3f}")
        return ", ".join(words)



FIELDS = ("input", "output", "score")




class TensorBoard:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        path = os.environ.get("TENSORBOARD_DIR") or str(folder / "tensorboard")
        # It hides what an earlier attempt logged for the steps that are run again.
        self.writer = SummaryWriter(path, purge_step=first_step + 1 if first_step else 0)

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        if samples:
            text = "\n\n".join(f"{name}: {each[name]}" for each in samples for name in FIELDS)
            as_code = "\n".join("    " + line for line in re.split("\r\n?|\n", text))  # no Markdown
            self.writer.add_text("val/generations", as_code, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class Wandb:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        import wandb

        id_file = folder / "wandb_id"  # so that a resumed run stays one run
        if not (first_step and id_file.exists()):
            id_file.write_text(secrets.token_hex(6))
        self.make_table = wandb.Table
        self.run = wandb.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            config=schema.to_tree(config),
            dir=folder,
            id=id_file.read_text(),
            resume="allow",
            settings=wandb.Settings(silent=True, console="off", login_timeout=30, init_timeout=60),
        )
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        entries: dict[str, Any] = {"step": step, **metrics}
        if samples:
            rows = [[each[name] for name in FIELDS] for each in samples]
            entries["val/generations"] = self.make_table(columns=list(FIELDS), data=rows)
        self.run.log(entries)

    def close(self) -> None:
        self.run.finish()


KINDS: dict[str, Callable[[Config, Path, int], Any]] = {
    "tensorboard": TensorBoard,
    "wandb": Wandb,
}


def problems(names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        if name in ("tensorboard", "wandb") and importlib.util.find_spec(name) is None:
            yield f"trainer.logger: {name} is not installed. Run `pip install {name}`, or drop it."


class Loggers:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        for name in sorted(set(config.trainer.logger) - {"console", *KINDS}):
            notice(f"warning: trainer.logger: {name} gets nothing, as it is not in loggers.KINDS.")
        self.open: dict[str, Any] = {k: x for k, x in KINDS.items() if k in config.trainer.logger}
        self.open = self._each(lambda kind: kind(config, folder, first_step))

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        self._each(lambda logger: logger.log(step, metrics, samples))

    def close(self) -> None:
        self._each(lambda logger: logger.close())

    def _each(self, action: Callable[[Any], Any]) -> dict[str, Any]:
        results = {}
        for name, logger in list(self.open.items()):
            try:
                results[name] = action(logger)
            except Exception as error:
                del self.open[name]
                notice(
                    f"warning: the logger {name} failed, and is off from here on: "
                    f"{first_line(error)}. metrics.jsonl still gets everything."
                )
        return results
