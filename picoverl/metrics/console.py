"""What a run looks like in a terminal: a progress bar, a line a step, and a summary."""

import sys
from typing import Any

from tqdm import tqdm

from picoverl.errors import printable, unless_closed
from picoverl.metrics import validation
from picoverl.metrics.validation import Record, Result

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
