"""`picoverl report`: one self-contained HTML page about one run or several, finished or not."""

import base64
import html
import importlib.util
import io
import itertools
import os
import re
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from picoverl.cli.results import METHOD, Run, across_seeds, paired, published_scores
from picoverl.errors import ConfigError, notice, printable
from picoverl.metrics import validation
from picoverl.run import saved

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
        runs: Run folders, or the folder of a sweep. A run may still be going. A checkpoint, hf/
            or best/ stands for the run that it is from.
        output: The file to write.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("The report needs matplotlib. Run `pip install matplotlib`.")
    if not runs:
        raise ConfigError("Name at least one run folder.")
    folders = []
    for folder in runs:
        folders += _run_folders(folder.expanduser().resolve())
    folders = list(dict.fromkeys(folders))
    common = os.path.commonpath([folder.parent for folder in folders])
    if any(folder.name.isdecimal() for folder in folders):  # name a sweep's runs with their sweep
        common = os.path.dirname(common)
    text = page([Run.read(folder, os.path.relpath(folder, common)) for folder in folders])
    try:
        output.expanduser().write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"--output: cannot write {output}: {error.strerror}.") from None
    print(f"Wrote {output}")


def _run_folders(path: Path) -> list[Path]:
    """Return the runs that a path stands for."""
    found = saved.identify(path)
    if found.run:
        if found.run != path:
            notice(f"Reporting on {found.run}, the run that {path} is from.")
        return [found.run]
    if found.checkpoint or found.model:
        raise ConfigError(
            f"{path} holds weights, and no run's metrics lie beside it. Name a run's folder, or "
            "measure these weights with `picoverl eval`."
        )
    return saved.runs_of(path) or [path]


def page(runs: Sequence[Run]) -> str:
    parts = [
        f"<h1>{html.escape(', '.join(run.name for run in runs))}</h1>",
        _charts(runs),
        _validation_table(runs),
        _published_table(runs),
        _seeds_tables(runs),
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
                _draw(axes, run, key, _line_style(run_index, label, labels))
        if pattern == validation.MEAN_KEY:
            _draw_published(axes, runs)
        _add_legend(figure, runs, labels)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def _draw(axes: Any, run: Run, key: str, style: dict[str, Any]) -> None:
    """Draw one metric. No line joins two validations that were done in different ways."""
    points = run.series(key)
    source = re.fullmatch(validation.MEAN_KEY, key, re.DOTALL)
    for steps in run.stretches(points) if key.startswith("val") else [list(points)]:
        marker = "." if len(steps) < 12 else ""
        axes.plot(steps, [points[step] for step in steps], marker=marker, **style)
        if source:
            results = run.validations()[source[1]]
            _shade_intervals(axes, {step: results[step] for step in steps}, style["color"])


def _draw_published(axes: Any, runs: Sequence[Run]) -> None:
    """Draw each published score as a level line, with a legend that says what reached it."""
    scores = published_scores(runs)
    for published, style in zip(scores, itertools.cycle(LINE_STYLES[1:])):
        text = printable(f"published, {published.score:g}: {published.label}")
        label = textwrap.fill(text, width=48, max_lines=3)
        axes.axhline(published.score, color="black", linestyle=style, linewidth=1, label=label)
    if scores:
        axes.legend(loc="best", fontsize="small")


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


def _table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]], note: str = ""
) -> str:
    """Return a table with all its text escaped, or nothing if it has no rows."""
    body = "".join(_row("td", row) for row in rows)
    if not body:
        return ""
    caption = f"<p>{html.escape(note)}</p>" if note else ""
    return f"<h2>{html.escape(title)}</h2>{caption}<table>{_row('th', headings)}{body}</table>"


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
    rows, notes = [], {}
    for run in runs:
        for source, results in run.validations().items():
            *earlier, steps = run.stretches(results)
            if earlier:
                notes[run.name] = (
                    f"{run.name} was validated on other data or in another way before step "
                    f"{steps[0]}, so the table starts there."
                )
            for step in sorted({steps[0], steps[-1]}):
                result = results[step]
                interval = _interval_text(result.interval)
                counts = result.counts.values()
                rows.append([run.name, source, step, result.mean, interval, *counts])
    outcomes = [name.replace("_", " ") for name in validation.OUTCOMES]
    headings = ["run", "source", "step", "mean", "95% interval", *outcomes]
    return _table("Validation, first and last", headings, rows, " ".join(notes.values()))


def _published_table(runs: Sequence[Run]) -> str:
    """Put each run's own model and data beside its published score, which may be for others."""
    rows = []
    for published, its_runs in published_scores(runs).items():
        for run in its_runs:
            own = [run.name, run.settings.get("model.path"), run.settings.get("data.val_files")]
            rows.append([published.score, published.label, published.source, *own])
    headings = ["score", "of", "source", "run", "the run's model", "the run's validation data"]
    note = "These scores come from the runs' settings. The runs did not measure them."
    return _table("Published scores", headings, rows, note)


def _seeds_tables(runs: Sequence[Run]) -> str:
    averages, left_out = across_seeds(runs)
    rows = []
    for average in averages:
        means = list(average.means.values())
        interval = _interval_text(validation.student_interval(means))
        names = [", ".join(average.means), "\n".join(average.differences), average.source]
        rows.append([*names, average.step, len(means), statistics.fmean(means), interval])
    headings = ["runs", "their settings", "source", "step", "seeds", "mean", "95% interval"]
    table = _table("Across seeds", headings, rows)
    return table + _table("Left out of the means over seeds", ["run", "why"], left_out.items())


def _comparison_table(first: Run, second: Run) -> str:
    notes = []
    methods = {run.settings.get(METHOD) for run in (first, second)}
    if len(methods - {None}) > 1:
        notes.append("These runs' validations are asked, sampled or scored in different ways.")
    for run in (first, second):
        if not run.is_finished:
            notes.append(f"{run.name} has failed or is unfinished.")
    headings = ["source", "problems", first.name, second.name, "change (95% interval)", "of them"]
    title = f"{second.name} against {first.name}"
    return _table(title, headings, paired(first, second), " ".join(notes))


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
    by_step = {file["step"]: file for file in validations}
    stretches = run.stretches(by_step)
    if stretches and len(stretches[-1]) > 1:
        first, last = by_step[stretches[-1][0]], by_step[stretches[-1][-1]]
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
    if sample["score"] is None:
        return f"[{sample['outcome']}]\n{sample['output']}"
    return f"[{sample['outcome']}, {sample['score']:.3g}]\n{sample['output']}"
