"""Turn a validation's samples into metrics: means with intervals, pass@k, and outcome counts."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from picoverl.metrics.summaries import OUTCOMES, Record

MEAN_KEY = r"val-core/(.*)/reward/mean@\d+"  # the pattern's group is the data source
Z = 1.959964  # the normal distribution's 97.5% quantile

Problem = list[Record]  # the samples of one problem


def metrics(records: Sequence[Record], n: int) -> dict[str, float]:
    """Return each data source's metrics, given `n` samples per prompt."""
    found: dict[str, float] = {}
    # A problem that is in the data twice gives no independent evidence, so the interval counts it
    # once, with twice the weight.
    distinct_problems = by_source(records)
    for source, problems in by_source(records, n).items():
        found[f"val-core/{source}/reward/mean@{n}"] = statistics.fmean(map(mean_score, problems))

        aux = f"val-aux/{source}"
        means = [mean_score(problem) for problem in distinct_problems[source]]
        weights = [len(problem) for problem in distinct_problems[source]]
        found[f"{aux}/reward/ci95_low"], found[f"{aux}/reward/ci95_high"] = interval(means, weights)

        powers_of_two = [2**power for power in range(n.bit_length())]
        for k in sorted({*powers_of_two, n}):
            found[f"{aux}/pass@{k}"] = _mean_pass_at(k, problems)

        counts: Counter[str] = Counter()
        parts = defaultdict(list)
        for problem in problems:
            for sample in problem:
                counts[sample["outcome"]] += 1
                for name, value in sample["parts"].items():
                    parts[name].append(value)
        for name in OUTCOMES:
            found[f"{aux}/count/{name}"] = counts[name]
        for name in sorted(parts):
            found[f"{aux}/{name}/mean@{n}"] = statistics.fmean(parts[name])
    return found


def by_source(records: Sequence[Record], n: int | None = None) -> dict[str, list[Problem]]:
    """Group samples, in any order, by data source and then by problem.

    With `n`, a group holds at most `n` samples, so a problem that is in the data twice has two.
    """
    sources: dict[str, list[Problem]] = defaultdict(list)
    latest_group: dict[tuple[str, str], Problem] = {}
    for record in records:
        source = record["data_source"]
        key = (source, record["problem"])
        if key not in latest_group or len(latest_group[key]) == n:
            latest_group[key] = []
            sources[source].append(latest_group[key])
        latest_group[key].append(record)
    return sources


def mean_score(samples: Sequence[Record]) -> float:
    return statistics.fmean(sample["score"] for sample in samples)


def _mean_pass_at(k: int, problems: list[Problem]) -> float:
    chances = []
    for samples in problems:
        right = sum(sample["outcome"] == "right" for sample in samples)
        chances.append(pass_at(min(k, len(samples)), right, len(samples)))
    return statistics.fmean(chances)


def pass_at(k: int, right: int, samples: int) -> float:
    """Return the chance that any of k samples is right. https://arxiv.org/abs/2107.03374"""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


# Confidence intervals


def interval(values: Sequence[float], weights: Sequence[int] | None = None) -> tuple[float, float]:
    """Return the mean's 95% interval: Wilson's if every value is 0 or 1, and else Student's."""
    if set(values) <= {0, 1}:
        count = _effective_count(values, weights)
        mean = statistics.fmean(values, weights)
        centre = (count * mean + Z**2 / 2) / (count + Z**2)
        half_width = Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4) / (count + Z**2)
        return max(0.0, centre - half_width), min(1.0, centre + half_width)

    low, high = student_interval(values, weights)
    are_fractions = min(values) >= 0 and max(values) <= 1
    if are_fractions and len(values) > 1:
        return max(0.0, low), min(1.0, high)
    return low, high


def student_interval(
    values: Sequence[float], weights: Sequence[int] | None = None
) -> tuple[float, float]:
    """Return Student's 95% interval for the mean. It is NaN for a single value."""
    if len(values) < 2:
        return math.nan, math.nan
    standard_error = statistics.stdev(values) / math.sqrt(_effective_count(values, weights))
    half_width = _t_quantile(len(values) - 1) * standard_error
    mean = statistics.fmean(values, weights)
    return mean - half_width, mean + half_width


def _t_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t: from a table, or from its series in 1/degrees."""
    table = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
    if degrees in table:
        return table[degrees]
    return Z + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5559 / degrees**3


def _effective_count(values: Sequence[float], weights: Sequence[int] | None) -> float:
    """Return Kish's effective sample size: the number of equal weights with the same variance."""
    if not weights:
        return len(values)
    return sum(weights) ** 2 / sum(weight**2 for weight in weights)


# Reading the metrics back


class Result(NamedTuple):
    """One data source's validation."""

    source: str
    mean: float
    interval: tuple[float, float] | None  # None if there is only one problem
    counts: dict[str, int]  # by the names in `OUTCOMES`
    teacher_kl: float | None


def results(line: dict[str, Any]) -> Iterator[Result]:
    """Yield each data source's result from a line of metrics.jsonl."""
    for key, mean in line.items():
        match = re.fullmatch(MEAN_KEY, key, re.DOTALL)
        if not match:
            continue
        source, n = match[1], key.rpartition("@")[2]
        aux = f"val-aux/{source}"
        low, high = line.get(f"{aux}/reward/ci95_low"), line.get(f"{aux}/reward/ci95_high")
        bounds = None
        if low is not None and high is not None and not math.isnan(low):
            bounds = (low, high)
        counts = {name: int(line.get(f"{aux}/count/{name}", 0)) for name in OUTCOMES}
        yield Result(source, mean, bounds, counts, line.get(f"{aux}/teacher_kl/mean@{n}"))
