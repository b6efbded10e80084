"""What a run looks like in a terminal: a progress bar, a line a step, and a summary."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from picoverl.errors import printable
from picoverl.validation import OUTCOMES, Record

# A metric, its heading and its format.
COLUMNS = (
    ("critic/score/mean", "score", "7.3f"),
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

    def __init__(self, enabled: bool, first_step: int, steps: int) -> None:
        self.enabled, self.steps = enabled, steps
        hidden = not (enabled and steps and sys.stderr.isatty())
        self.bar = tqdm(
            initial=first_step, total=steps, leave=False, disable=hidden, bar_format=BAR
        )
        self.columns: list[tuple[str, str, str]] = []

    def say(self, text: str, file: Any = None) -> None:
        if self.enabled or file:  # a warning is shown in any case
            self.bar.write(printable(text), file=file or sys.stdout)
            sys.stdout.flush()

    def show(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        label = f"step {step:{len(str(self.steps))}}/{self.steps}"
        if "timing_s/step" in metrics:
            columns = [each for each in COLUMNS if each[0] in metrics]
            if columns != self.columns:
                headings = (f"{name:>{form.split('.')[0]}}" for _, name, form in columns)
                self.say("  ".join([" " * len(label), *headings]))
                self.columns = columns
            self.say("  ".join([label, *(f"{metrics[key]:{form}}" for key, _, form in columns)]))
            self.bar.update(step - self.bar.n)
        for source, score in _scores(metrics):
            counts = ((name, metrics[f"val-aux/{source}/count/{name}"]) for name in OUTCOMES)
            words = [f"{count:.0f} {name.replace('_', ' ')}" for name, count in counts if count]
            self.say(f"{label}  {source}: {score}; {', '.join(words)}")
        for sample in samples:
            self.say(f"  {sample['input']!r}\n    -> {sample['output']!r} ({sample['score']:.3g})")

    def summarise(self, lines: list[dict[str, Any]], model: str) -> None:
        """`lines` are those of metrics.jsonl."""
        series: dict[str, list[str]] = {}
        for line in lines:
            found = list(_scores(line))
            if line.get("critic/score/mean") is not None:
                found.append(("Training score", f"{line['critic/score/mean']:.3f}"))
            for name, score in found:
                series.setdefault(name, []).append(f"{score} at step {line['step']}")
        self.say("")
        for name, scores in series.items():
            self.say(f"{name}: {' -> '.join(dict.fromkeys([scores[0], scores[-1]]))}")
        self.say(f"The model is in {model}")


def _scores(metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each data source's validation score in words, with its 95% interval."""
    for key, mean in metrics.items():
        if match := re.fullmatch(r"val-core/(.*)/reward/mean@(\d+)", key, re.DOTALL):
            aux = f"val-aux/{match[1]}"
            low, high = (metrics.get(f"{aux}/reward/ci95_{end}") for end in ("low", "high"))
            is_known = low is not None and low == low
            words = f"{mean:.3f} ({low:.3f} to {high:.3f})" if is_known else f"{mean:.3f}"
            if (kl := metrics.get(f"{aux}/teacher_kl/mean@{match[2]}")) is not None:
                words += f", KL to the teacher {kl:.3f}"
            yield match[1], words
