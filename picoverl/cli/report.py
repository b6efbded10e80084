"""One self-contained HTML page about one run or several. They may still be running."""

import base64
import html
import importlib.util
import io
import json
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from picoverl.compose.values import dotted, leaves, plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import ConfigError, first_line, printable
from picoverl.metrics import validation
from picoverl.run.earlier import read_metrics

# A title, and the metrics that it shows. A group in the pattern names the line.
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
SEED_AND_NAMES = """trainer.seed trainer.project_name trainer.experiment_name
    trainer.default_local_dir trainer.rollout_data_dir trainer.validation_data_dir
    global_profiler.save_path skip.rollout.dump_dir"""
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


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    samples: dict[str, list[Any]]  # "train" and "val": the files in samples/, by step

    @classmethod
    def read(cls, folder: Path, name: str) -> "Run":
        if not (folder / "metrics.jsonl").is_file():
            raise ConfigError(f"{folder} has no metrics.jsonl. Name a run's folder.")
        try:
            lines = sorted(read_metrics(folder / "metrics.jsonl").values(), key=_step)
            samples = {
                kind: sorted(map(_json, folder.glob(f"samples/{kind}-*.json")), key=_step)
                for kind in ("train", "val")
            }
        except (ValueError, KeyError, TypeError, OSError) as error:
            raise ConfigError(f"{folder} has a damaged file: {first_line(error)}.") from None
        config = folder / "config.yaml"
        tree = plain(YamlFile(config).tree) if config.is_file() else {}
        return cls(name, {dotted(keys): value for keys, value in leaves(tree)}, lines, samples)

    def series(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.lines if line.get(key) is not None}

    def validations(self) -> dict[str, dict[int, validation.Result]]:
        """By data source, and then by step."""
        found: dict[str, dict[int, validation.Result]] = {}
        for line in self.lines:
            for result in validation.results(line):
                found.setdefault(result.source, {})[line["step"]] = result
        return found

    def matching(self, pattern: str) -> Iterator[tuple[str, str]]:
        """The metrics that match, each with its line's name."""
        for key in dict.fromkeys(key for line in self.lines for key in line):
            if match := re.fullmatch(pattern, key, re.DOTALL):
                yield key, "".join(match.groups())


def _json(path: Path) -> Any:
    return json.loads(path.read_text())


def _step(entry: dict[str, Any]) -> int:
    return int(entry["step"])


def chart(title: str, pattern: str, runs: Sequence[Run]) -> bytes | None:
    """An SVG picture, or None if no run has such a metric."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = list(dict.fromkeys(name for run in runs for _, name in run.matching(pattern)))
    if not names:
        return None

    def look(run: int, name: str) -> dict[str, Any]:
        """Colours tell the metrics apart if there are several, and else the runs."""
        if len(names) == 1:
            return {"color": f"C{run}"}
        colour = f"C{names.index(name)}" if name in names else "grey"
        return {"color": colour, "linestyle": ("-", "--", ":", "-.")[run % 4]}

    with rc_context({"text.parse_math": False, "axes.spines.top": 0, "axes.spines.right": 0}):
        figure = Figure(figsize=(5, 3.6), layout="constrained")
        axes = figure.subplots()
        for index, run in enumerate(runs):
            for key, name in run.matching(pattern):
                points, style = run.series(key), look(index, name)
                marker = "." if len(points) < 12 else ""
                axes.plot(list(points), list(points.values()), marker=marker, **style)
                if pattern == validation.MEAN_KEY:
                    _shade(axes, run.validations()[name], style["color"])
        entries = [(name, look(0, name)) for name in names if name and (names[1:] or not runs[1:])]
        entries += [(run.name, look(index, "")) for index, run in enumerate(runs) if runs[1:]]
        if entries:
            handles = [Line2D([], [], **style) for _, style in entries]
            labels = [printable(label)[-24:] for label, _ in entries]
            figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
        axes.set(title=title, xlabel="step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return picture.getvalue()


def _shade(axes: Any, results: dict[int, validation.Result], colour: str) -> None:
    if band := [(step, *each.interval) for step, each in results.items() if each.interval]:
        axes.fill_between(*zip(*band, strict=True), color=colour, alpha=0.15, linewidth=0)


class Prompt(str):
    """A sample's input, with its pictures in base64."""

    def __new__(cls, sample: dict[str, Any]) -> "Prompt":
        made = super().__new__(cls, sample["input"])
        vars(made)["pictures"] = sample.get("pictures", ())
        return made


def _pictures(cell: Any) -> str:
    sources = (html.escape(f"data:image/png;base64,{x}") for x in getattr(cell, "pictures", ()))
    return "".join(f'<img alt="a picture of the prompt" src="{source}">' for source in sources)


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """All text reaches the page through here, and is escaped. No rows, no table."""

    def line(tag: str, cells: Sequence[Any]) -> str:
        texts = (f"{x:.3f}" if isinstance(x, float) else str(x) for x in cells)
        both = zip(map(_pictures, cells), map(html.escape, texts), strict=True)
        return "".join(f"<{tag}><div>{pictures}{text}</div></{tag}>" for pictures, text in both)

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    head = f"<h2>{html.escape(title)}</h2><table><tr>{line('th', headings)}</tr>"
    return f"{head}{body}</table>" if body else ""


def _results(runs: Sequence[Run]) -> Iterator[list[Any]]:
    for run in runs:
        for source, results in run.validations().items():
            for step in sorted({min(results), max(results)}):
                result = results[step]
                band = "{:.3f} to {:.3f}".format(*result.interval) if result.interval else ""
                yield [run.name, source, step, result.mean, band, *result.counts.values()]


def paired(first: Run, second: Run) -> Iterator[list[Any]]:
    """Each run's last validation, on the problems that both have."""
    if not (first.samples["val"] and second.samples["val"]):
        return
    old, new = first.samples["val"][-1], second.samples["val"][-1]
    for source, scores in old["scores"].items():
        others = new["scores"].get(source, {})
        if shared := [problem for problem in scores if problem in others]:
            changes = [others[problem] - scores[problem] for problem in shared]
            low, high = validation.student_interval(changes)
            means = [statistics.fmean(each[k] for k in shared) for each in (scores, others)]
            wins, losses = sum(x > 0 for x in changes), sum(x < 0 for x in changes)
            yield [
                source,
                len(shared),
                f"{means[0]:.3f} at step {old['step']}",
                f"{means[1]:.3f} at step {new['step']}",
                f"{statistics.fmean(changes):+.3f} ({low:+.3f} to {high:+.3f})",
                f"{wins} better, {losses} worse",
            ]


def _responses(run: Run) -> str:
    def shown(sample: Any) -> str:
        return f"[{sample['outcome']}, {sample['score']:.3g}]\n{sample['output']}"

    if len(run.samples["val"]) > 1:  # the same problems each time
        early, *_, late = run.samples["val"]
        pairs = zip(early["examples"], late["examples"], strict=False)
        if early["scores"].keys() == late["scores"].keys():
            rows = [[Prompt(a), shown(a), shown(b)] for a, b in pairs if a["input"] == b["input"]]
            headings = ["prompt", f"step {early['step']}", f"step {late['step']}"]
            return _table(f"Validation responses of {run.name}", headings, rows)
    files = run.samples["train"] or run.samples["val"]
    rows = [[f["step"], Prompt(each), shown(each)] for f in files for each in f["examples"][:3]]
    return _table(f"Responses of {run.name}", ["step", "prompt", "response"], rows)


def across_seeds(runs: Sequence[Run]) -> Iterator[list[Any]]:
    """The last validations of runs that differ only in their seeds, names and folders."""
    kinds: dict[tuple[tuple[str, str], ...], list[Run]] = {}
    for run in runs:
        rest = (
            (key, str(x)) for key, x in run.settings.items() if key not in SEED_AND_NAMES.split()
        )
        kinds.setdefault(tuple(sorted(rest)), []).append(run)
    shared = set.intersection(*map(set, kinds))
    for kind, members in kinds.items():
        by_seed = {run.settings.get("trainer.seed"): run for run in members}  # a repeat is no news
        own = "\n".join("=".join(pair) for pair in kind if pair not in shared)
        lasts: dict[str, dict[str, tuple[int, float]]] = {}
        for run in by_seed.values():
            for source, results in run.validations().items():
                lasts.setdefault(source, {})[run.name] = (max(results), results[max(results)].mean)
        for source, found in lasts.items():
            steps, means = zip(*found.values(), strict=True)
            if len(means) > 1:
                band = "{:.3f} to {:.3f}".format(*validation.student_interval(means))
                at = ", ".join(map(str, sorted(set(steps))))
                yield [", ".join(found), own, source, at, len(means), statistics.fmean(means), band]


def _charts(runs: Sequence[Run]) -> dict[str, str]:
    """Those of `CHARTS`, and one for each of the scorers' numbers."""
    keys = dict.fromkeys(
        key for run in runs for key, _ in run.matching(r"reward/(?!timed_out/).*/mean")
    )
    return CHARTS | {printable(key): re.escape(key) for key in keys}


def page(runs: Sequence[Run]) -> str:
    names = [run.name for run in runs]
    pictures = [
        f'<img alt="{html.escape(title)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
        for title, pattern in _charts(runs).items()
        if (svg := chart(title, pattern, runs))
    ]
    outcomes = [name.replace("_", " ") for name in validation.OUTCOMES]
    headings = ["run", "source", "step", "mean", "95% interval", *outcomes]
    parts = [
        f"<h1>{html.escape(', '.join(names))}</h1>",
        f'<div class="charts">{"".join(pictures)}</div>' if pictures else "<p>No steps yet.</p>",
        _table("Validation, first and last", headings, _results(runs)),
    ]
    headings = ["runs", "their settings", "source", "step", "seeds", "mean", "95% interval"]
    parts.append(_table("Across seeds", headings, across_seeds(runs)))
    for other in runs[1:]:
        headings = ["source", "problems", names[0], other.name, "change (95% interval)", "of them"]
        parts.append(_table(f"{other.name} against {names[0]}", headings, paired(runs[0], other)))
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [str(run.settings.get(key, "")) for run in runs] for key in keys}
    differing = [[key, *each] for key, each in values.items() if len(set(each)) > 1]
    parts.append(_table("Settings that differ", ["setting", *names], differing))
    parts += map(_responses, runs)
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>picoverl report</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<style>{STYLE}</style>{''.join(parts)}</html>"
    )


def _runs_in(folder: Path) -> list[Path]:
    """A sweep's folder stands for its runs."""
    inner = [path.parent for path in folder.glob("*/metrics.jsonl") if path.parent.name.isdecimal()]
    is_sweep = inner and not (folder / "metrics.jsonl").exists()
    return sorted(inner, key=lambda path: int(path.name)) if is_sweep else [folder]


def report(runs: list[Path], /, output: Path = Path("report.html")) -> None:
    """Write one self-contained HTML page. Further runs are compared with the first.

    Args:
        runs: Run folders, or that of a sweep. A run may still be going.
        output: The file to write.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("The report needs matplotlib. Run `pip install matplotlib`.")
    if not runs:
        raise ConfigError("Name at least one run folder.")
    folders = [each for folder in runs for each in _runs_in(folder.expanduser().resolve())]
    common = os.path.commonpath([folder.parent for folder in folders])
    if any(folder.name.isdecimal() for folder in folders):  # a sweep's number alone says little
        common = os.path.dirname(common)
    text = page([Run.read(folder, os.path.relpath(folder, common)) for folder in folders])
    try:
        output.expanduser().write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"--output: cannot write {output}: {error.strerror}.") from None
    print(f"Wrote {output}")
