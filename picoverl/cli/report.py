"""`picoverl report`: one self-contained HTML page about one run or several, finished or not."""

import base64
import html
import importlib.util
import io
import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from picoverl.compose.values import dotted, leaves, plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, first_line, printable
from picoverl.metrics import validation
from picoverl.run.earlier import read_metrics

# Each chart's title, and a pattern for its metrics. A group in the pattern labels the line.
CHARTS = {
    "Training reward": r"critic/score/mean",
    "Validation reward, with 95% interval": validation.MEAN_KEY,
    "Cross-entropy": r"(train|val)/loss",
    "Validation pass@k": r"val-aux/(.*/pass@\d+)",
    "Training reward by source": r"critic/score/by_source/(.*)",
    "KL": r"(?:actor/)?(kl_loss|reward_kl_penalty|ppo_kl|distillation/kl|rollout_corr/kl)",
    "Entropy": r"actor/entropy",
    "Response length": r"response_length/mean",
    "Seconds by phase": r"timing_s/(?!step$|testing$|save_checkpoint$|data$|dump_)(.*)",
}
SCORER_METRICS = r"reward/(?!timed_out/).*/mean"  # each of these gets a chart too
LINE_STYLES = ("-", "--", ":", "-.")
# Runs that differ only in these settings are repeats of one experiment.
SEED_AND_NAMES = (
    "trainer.seed",
    "trainer.project_name",
    "trainer.experiment_name",
    "trainer.default_local_dir",
    "trainer.rollout_data_dir",
    "trainer.validation_data_dir",
    "global_profiler.save_path",
    "skip.rollout.dump_dir",
)
CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 72em; padding: 0 1em }
.charts { display: grid; gap: 1em; grid-template-columns: repeat(auto-fit, minmax(20em, 1fr)) }
img { width: 100% }
td img { display: block; width: auto }
table { border-collapse: collapse; margin-bottom: 1em; width: 100% }
th, td { border-bottom: 1px solid #ddd; padding: .4em .8em .4em 0; text-align: left }
td { vertical-align: top }
td div { max-height: 16em; max-width: 28em; overflow: auto; white-space: pre-wrap }
"""


def report(runs: list[Path], /, output: Path = Path("report.html")) -> None:
    """Write one self-contained HTML page. Further runs are compared with the first.

    Args:
        runs: Run folders, or the folder of a sweep. A run may still be going.
        output: The file to write.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("The report needs matplotlib. Run `pip install matplotlib`.")
    if not runs:
        raise ConfigError("Name at least one run folder.")
    folders = []
    for folder in runs:
        folders += _run_folders(folder.expanduser().resolve())
    common = os.path.commonpath([folder.parent for folder in folders])
    if any(folder.name.isdecimal() for folder in folders):  # name a sweep's runs with their sweep
        common = os.path.dirname(common)
    text = page([Run.read(folder, os.path.relpath(folder, common)) for folder in folders])
    try:
        output.expanduser().write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"--output: cannot write {output}: {error.strerror}.") from None
    print(f"Wrote {output}")


def _run_folders(folder: Path) -> list[Path]:
    """Return a sweep's numbered runs, or else the folder itself."""
    numbered = []
    for path in folder.glob("*/metrics.jsonl"):
        if path.parent.name.isdecimal():
            numbered.append(path.parent)
    if not numbered or (folder / "metrics.jsonl").exists():
        return [folder]
    return sorted(numbered, key=lambda path: int(path.name))


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # by dotted key
    lines: list[dict[str, Any]]  # of metrics.jsonl, in the order of their steps
    samples: dict[str, list[Any]]  # for "train" and "val", the files of samples/ in that order

    @classmethod
    def read(cls, folder: Path, name: str) -> "Run":
        if not (folder / "metrics.jsonl").is_file():
            raise ConfigError(f"{folder} has no metrics.jsonl. Name a run's folder.")
        try:
            lines = _by_step(read_metrics(folder / "metrics.jsonl").values())
            samples = {}
            for split in ("train", "val"):
                paths = folder.glob(f"samples/{split}-*.json")
                samples[split] = _by_step(json.loads(path.read_text()) for path in paths)
        except (ValueError, KeyError, TypeError, OSError) as error:
            raise ConfigError(f"{folder} has a damaged file: {first_line(error)}.") from None

        settings = {}
        if (folder / "config.yaml").is_file():
            for keys, value in leaves(plain(YamlFile(folder / "config.yaml").tree)):
                settings[dotted(keys)] = value
        return cls(name, settings, lines, samples)

    def series(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.lines if line.get(key) is not None}

    def validations(self) -> dict[str, dict[int, validation.Result]]:
        """Return the validation results by data source, and then by step."""
        found: dict[str, dict[int, validation.Result]] = {}
        for line in self.lines:
            for result in validation.results(line):
                found.setdefault(result.source, {})[line["step"]] = result
        return found

    def matching(self, pattern: str) -> dict[str, str]:
        """Return the metrics that match a pattern, each with the label of its line."""
        every_metric: dict[str, Any] = {}
        for line in self.lines:
            every_metric |= line
        labels = {}
        for key in every_metric:
            match = re.fullmatch(pattern, key, re.DOTALL)
            if match:
                labels[key] = "".join(match.groups())
        return labels


def _by_step(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(entries, key=lambda entry: int(entry["step"]))


def page(runs: Sequence[Run]) -> str:
    parts = [
        f"<h1>{html.escape(', '.join(run.name for run in runs))}</h1>",
        _charts(runs),
        _validation_table(runs),
        _seeds_table(runs),
    ]
    for other in runs[1:]:
        parts.append(_comparison_table(runs[0], other))
    parts.append(_settings_table(runs))
    for run in runs:
        parts.append(_responses_table(run))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>picoverl report</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_POLICY}">'
        f"<style>{STYLE}</style>{''.join(parts)}</html>"
    )


# Charts


def _charts(runs: Sequence[Run]) -> str:
    patterns = dict(CHARTS)
    for run in runs:
        for key in run.matching(SCORER_METRICS):
            patterns[printable(key)] = re.escape(key)
    images = []
    for title, pattern in patterns.items():
        svg = chart(title, pattern, runs)
        if svg:
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
            images.append(f'<img alt="{html.escape(title)}" src="{source}">')
    if not images:
        return "<p>No steps yet.</p>"
    return f'<div class="charts">{"".join(images)}</div>'


def chart(title: str, pattern: str, runs: Sequence[Run]) -> bytes | None:
    """Return an SVG image of the metrics that match, or None if no run has any."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    labels: list[str] = []
    for run in runs:
        for label in run.matching(pattern).values():
            if label not in labels:
                labels.append(label)
    if not labels:
        return None

    with rc_context({"text.parse_math": False, "axes.spines.top": 0, "axes.spines.right": 0}):
        figure = Figure(figsize=(5, 3.6), layout="constrained")
        axes = figure.subplots()
        for run_index, run in enumerate(runs):
            for key, label in run.matching(pattern).items():
                points = run.series(key)
                style = _line_style(run_index, label, labels)
                marker = "." if len(points) < 12 else ""
                axes.plot(list(points), list(points.values()), marker=marker, **style)
                if pattern == validation.MEAN_KEY:
                    _shade_intervals(axes, run.validations()[label], style["color"])
        _add_legend(figure, runs, labels)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _line_style(run_index: int, label: str, labels: list[str]) -> dict[str, Any]:
    """Colour the lines by metric if there are several metrics, and otherwise by run."""
    if len(labels) == 1:
        return {"color": f"C{run_index}"}
    colour = f"C{labels.index(label)}" if label in labels else "grey"
    return {"color": colour, "linestyle": LINE_STYLES[run_index % len(LINE_STYLES)]}


def _shade_intervals(axes: Any, results: dict[int, validation.Result], colour: str) -> None:
    steps, lows, highs = [], [], []
    for step, result in results.items():
        if result.interval:
            steps.append(step)
            lows.append(result.interval[0])
            highs.append(result.interval[1])
    if steps:
        axes.fill_between(steps, lows, highs, color=colour, alpha=0.15, linewidth=0)


def _add_legend(figure: Any, runs: Sequence[Run], labels: list[str]) -> None:
    from matplotlib.lines import Line2D

    handles, texts = [], []

    def add(text: str, style: dict[str, Any]) -> None:
        handles.append(Line2D([], [], **style))
        texts.append(printable(text)[-24:])

    if len(labels) > 1 or len(runs) == 1:
        for label in filter(None, labels):
            add(label, _line_style(0, label, labels))
    if len(runs) > 1:
        for run_index, run in enumerate(runs):
            add(run.name, _line_style(run_index, "", labels))
    if handles:
        figure.legend(handles, texts, loc="outside lower center", ncols=2, frameon=False)


# Tables


@dataclass(frozen=True)
class PromptCell:
    text: str
    images: Sequence[str]  # PNG files, in base64

    @classmethod
    def of(cls, sample: dict[str, Any]) -> "PromptCell":
        return cls(sample["input"], sample.get("pictures", ()))


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a table with all its text escaped, or nothing if it has no rows."""
    body = "".join(_row("td", row) for row in rows)
    if not body:
        return ""
    return f"<h2>{html.escape(title)}</h2><table>{_row('th', headings)}{body}</table>"


def _row(tag: str, cells: Sequence[Any]) -> str:
    contents = "".join(f"<{tag}><div>{_cell(cell)}</div></{tag}>" for cell in cells)
    return f"<tr>{contents}</tr>"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    if not isinstance(value, PromptCell):
        return html.escape(str(value))
    images = ""
    for image in value.images:
        source = html.escape(f"data:image/png;base64,{image}")
        images += f'<img alt="an image in the prompt" src="{source}">'
    return images + html.escape(str(value.text))


def _interval_text(interval: tuple[float, float] | None) -> str:
    if interval is None:
        return ""
    low, high = interval
    return f"{low:.3f} to {high:.3f}"


def _validation_table(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        for source, results in run.validations().items():
            for step in sorted({min(results), max(results)}):
                result = results[step]
                interval = _interval_text(result.interval)
                counts = result.counts.values()
                rows.append([run.name, source, step, result.mean, interval, *counts])
    outcomes = [name.replace("_", " ") for name in validation.OUTCOMES]
    headings = ["run", "source", "step", "mean", "95% interval", *outcomes]
    return _table("Validation, first and last", headings, rows)


def _seeds_table(runs: Sequence[Run]) -> str:
    headings = ["runs", "their settings", "source", "step", "seeds", "mean", "95% interval"]
    return _table("Across seeds", headings, across_seeds(runs))


def across_seeds(runs: Sequence[Run]) -> Iterator[list[Any]]:
    """Yield the mean last validation of runs that differ only in seeds, names and folders."""
    experiments: dict[frozenset[tuple[str, str]], dict[Any, Run]] = defaultdict(dict)
    for run in runs:
        settings = set()
        for key, value in run.settings.items():
            if key not in SEED_AND_NAMES:
                settings.add((key, str(value)))
        seed = run.settings.get("trainer.seed")
        experiments[frozenset(settings)][seed] = run  # a repeated seed counts once
    common = frozenset.intersection(*experiments)

    for experiment, by_seed in experiments.items():
        differences = "\n".join(f"{key}={value}" for key, value in sorted(experiment - common))
        last_results = defaultdict(list)  # by data source
        for run in by_seed.values():
            for source, results in run.validations().items():
                step = max(results)
                last_results[source].append((run.name, step, results[step].mean))
        for source, entries in last_results.items():
            if len(entries) < 2:
                continue
            names, steps, means = zip(*entries, strict=True)
            yield [
                ", ".join(names),
                differences,
                source,
                ", ".join(map(str, sorted(set(steps)))),
                len(means),
                statistics.fmean(means),
                _interval_text(validation.student_interval(means)),
            ]


def _comparison_table(first: Run, second: Run) -> str:
    headings = ["source", "problems", first.name, second.name, "change (95% interval)", "of them"]
    return _table(f"{second.name} against {first.name}", headings, paired(first, second))


def paired(first: Run, second: Run) -> Iterator[list[Any]]:
    """Yield a comparison of two runs' last validations, on the problems that both have."""
    if not first.samples["val"] or not second.samples["val"]:
        return
    old, new = first.samples["val"][-1], second.samples["val"][-1]
    for source, scores in old["scores"].items():
        other_scores = new["scores"].get(source, {})
        old_scores, new_scores, changes = [], [], []
        for problem, score in scores.items():
            if problem in other_scores:
                old_scores.append(score)
                new_scores.append(other_scores[problem])
                changes.append(other_scores[problem] - score)
        if not changes:
            continue
        low, high = validation.student_interval(changes)
        better = sum(change > 0 for change in changes)
        worse = sum(change < 0 for change in changes)
        yield [
            source,
            len(changes),
            f"{statistics.fmean(old_scores):.3f} at step {old['step']}",
            f"{statistics.fmean(new_scores):.3f} at step {new['step']}",
            f"{statistics.fmean(changes):+.3f} ({low:+.3f} to {high:+.3f})",
            f"{better} better, {worse} worse",
        ]


def _settings_table(runs: Sequence[Run]) -> str:
    every_setting: dict[str, Any] = {}
    for run in runs:
        every_setting |= run.settings
    rows = []
    for key in every_setting:
        values = [str(run.settings.get(key, "")) for run in runs]
        if len(set(values)) > 1:
            rows.append([key, *values])
    return _table("Settings that differ", ["setting", *(run.name for run in runs)], rows)


def _responses_table(run: Run) -> str:
    """Show the first and last validation side by side, or else a few samples of each step."""
    validations = run.samples["val"]
    rows: list[list[Any]] = []
    if len(validations) > 1 and validations[0]["scores"].keys() == validations[-1]["scores"].keys():
        first, last = validations[0], validations[-1]
        for early, late in zip(first["examples"], last["examples"], strict=False):
            if early["input"] == late["input"]:
                rows.append([PromptCell.of(early), _response_text(early), _response_text(late)])
        headings = ["prompt", f"step {first['step']}", f"step {last['step']}"]
        return _table(f"Validation responses of {run.name}", headings, rows)

    for file in run.samples["train"] or validations:
        for sample in file["examples"][:3]:
            rows.append([file["step"], PromptCell.of(sample), _response_text(sample)])
    return _table(f"Responses of {run.name}", ["step", "prompt", "response"], rows)


def _response_text(sample: dict[str, Any]) -> str:
    return f"[{sample['outcome']}, {sample['score']:.3g}]\n{sample['output']}"
