"""Read runs' results for the report, and compare those that can be compared."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from picoverl.compose.values import dotted, leaves
from picoverl.errors import ConfigError, first_line
from picoverl.metrics import validation
from picoverl.redaction import redact
from picoverl.run import saved
from picoverl.run.earlier import read_metrics
from picoverl.run.history import History
from picoverl.run.identity import BOOKKEEPING, is_in

SEED = "trainer.seed"
CONTENT = "content of "  # with a setting's key, this labels the fingerprint of what that names
METHOD = CONTENT + "the scorer and the validation's settings"


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]  # those that trained it, by dotted key
    lines: list[dict[str, Any]]  # of metrics.jsonl, in the order of their steps
    samples: dict[str, list[Any]]  # for "train" and "val", the files of samples/ in that order
    history: History
    is_finished: bool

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

        found, past = saved.identify(folder), History.read(folder)
        last_step = lines[-1]["step"] if lines else 0
        settings = _labels(found, past, last_step)
        is_finished = found.status.is_finished or bool(lines and settings.get("trainer.val_only"))
        samples = redact(samples, is_data=True)
        return cls(name, settings, lines, samples, past, is_finished)

    def series(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.lines if line.get(key) is not None}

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

    def validations(self) -> dict[str, dict[int, validation.Result]]:
        """Return the validation results by data source, and then by step."""
        found: dict[str, dict[int, validation.Result]] = {}
        for line in self.lines:
            for result in validation.results(line):
                found.setdefault(result.source, {})[line["step"]] = result
        return found

    def stretches(self, steps: Iterable[int]) -> list[list[int]]:
        """Split validated steps wherever the validation's data, sampling or scorer changed."""
        stretches: list[list[int]] = []
        for step in steps:
            if not stretches or not self._are_alike(stretches[-1][-1], step):
                stretches.append([])
            stretches[-1].append(step)
        return stretches

    def _are_alike(self, *steps: int) -> bool:
        ids = [self.history.validations.get(str(step)) for step in steps]
        if all(ids):
            return ids[0] == ids[1]
        # An earlier release recorded only the problems.
        problems = []
        for file in self.samples["val"]:
            if file["step"] in steps:
                problems.append({source: set(ids) for source, ids in file["scores"].items()})
        return all(each == problems[0] for each in problems)


def _by_step(entries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(entries, key=lambda entry: int(entry["step"]))


def _labels(found: saved.Saved, past: History, last_step: int) -> dict[str, Any]:
    """Return the settings, with the earlier values of those that changed on the way."""
    labels = _by_dotted_key(found.settings())
    for key, digest in found.status.digests.items():  # ${oc.env:NAME} can stand for any value
        labels[key] = f"{labels.get(key, '')} (digest {digest})"
    for resume in reversed(past.resumes):
        for key, old in _by_dotted_key(resume["settings"]).items():
            if resume["step"] >= last_step:  # the new value has trained no step
                labels[key] = old
            else:
                labels[key] = f"{old} until step {resume['step']}, then {labels.get(key)}"

    for key, fingerprint in found.status.fingerprints.items():
        # With a limit on the rows, each seed may choose others.
        row_limit = labels.get(key.replace("_files", "_max_samples"))
        if not (key.endswith("_files") and row_limit != -1):
            labels[CONTENT + key] = fingerprint[:8]
    if past.method:
        labels[METHOD] = past.method[:8]
    if found.status.branched_from:
        labels["branched from"] = f"checkpoint {found.status.branched_from['checksum'][:8]}"
    elif labels.get("trainer.resume_mode") == "resume_path":  # version 0.1.0 has only this
        labels["branched from"] = labels["trainer.resume_from_path"]
    return labels


def _by_dotted_key(tree: dict[str, Any]) -> dict[str, Any]:
    return {dotted(keys): value for keys, value in leaves(tree)}


# Published scores


@dataclass(frozen=True)
class Published:
    score: float
    label: str
    source: str


def published_scores(runs: Sequence[Run]) -> dict[Published, list[Run]]:
    """Return each distinct score in the runs' `published` settings, with the runs that state it."""
    found: dict[Published, list[Run]] = {}
    for run in runs:
        score = run.settings.get("published.score")
        if score is None:
            continue
        # A finished run gets its score by an edit of config.yaml, which nothing has checked.
        where = f"In the config.yaml of {run.name}, published.score"
        if type(score) not in (int, float) or not math.isfinite(score):
            raise ConfigError(f"{where} is {score!r}. Write a number, such as 0.543.")
        label = run.settings.get("published.label")
        if not label:
            raise ConfigError(f"{where} needs published.label.")
        source = run.settings.get("published.source") or ""
        found.setdefault(Published(float(score), str(label), str(source)), []).append(run)
    return found


# Across seeds


@dataclass(frozen=True)
class Average:
    """The last validations of runs that differ only in their seeds."""

    differences: list[str]  # the settings that tell these runs from the others
    source: str
    step: int
    means: dict[str, float]  # by run


def across_seeds(runs: Sequence[Run]) -> tuple[list[Average], dict[str, str]]:
    """Return the averages, and for each run that is in none of them, the reason."""
    if len({run.settings.get(SEED) for run in runs}) < 2:
        return [], {}
    left_out = {}
    experiments: dict[frozenset[str], dict[Any, Run]] = defaultdict(dict)
    for run in runs:
        by_seed, seed = experiments[_experiment(run)], run.settings.get(SEED)
        if not run.is_finished:
            step = run.lines[-1]["step"] if run.lines else 0
            left_out[run.name] = f"It has failed or is unfinished, at step {step}."
        elif seed in by_seed:
            left_out[run.name] = f"It repeats {by_seed[seed].name}, with the same seed."
        else:
            by_seed[seed] = run

    averages: list[Average] = []
    common = frozenset.intersection(*experiments)
    for experiment, by_seed in experiments.items():
        averages += _averages(by_seed.values(), sorted(experiment - common))
    averaged = {name for average in averages for name in average.means}
    for run in runs:
        if run.name not in averaged and run.name not in left_out and run.validations():
            left_out[run.name] = "No other seed has finished with its settings, at its last step."
    return averages, left_out


def _experiment(run: Run) -> frozenset[str]:
    """Return the settings that a repeat of the run with another seed would share."""
    settings = set()
    for key, value in run.settings.items():
        if key != SEED and not is_in(key, BOOKKEEPING):
            settings.add(f"{key}={value}")
    return frozenset(settings)


def _averages(runs: Iterable[Run], differences: list[str]) -> Iterator[Average]:
    means: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)  # by source and step
    for run in runs:
        for result in validation.results(run.lines[-1]):
            if not math.isnan(result.mean):
                means[result.source, run.lines[-1]["step"]][run.name] = result.mean
    for (source, step), by_run in means.items():
        if len(by_run) > 1:
            yield Average(differences, source, step, by_run)


# One run against another


def paired(first: Run, second: Run) -> Iterator[list[Any]]:
    """Yield a comparison of two runs' last validations, on the problems that both have scored."""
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
