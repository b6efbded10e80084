"""Turn a validation's samples into metrics: means with intervals, pass@k, and outcome counts.

A sample that could not be scored is neither right nor wrong. The mean leaves it out, unless the
user has set a score for it, and the interval covers any score that it might have had.
"""

import itertools
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from picoverl.metrics.summaries import FAILURE_OUTCOMES, OUTCOMES, Record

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
        samples = list(itertools.chain(*problems))
        mean = low = high = math.nan  # stand-in scores alone would say nothing about the model
        if not all(map(has_failed, samples)):
            mean = statistics.fmean(x for x in map(mean_score, problems) if x is not None)
            low, high = _score_interval(distinct_problems[source])

        aux = f"val-aux/{source}"
        found[f"val-core/{source}/reward/mean@{n}"] = mean
        found[f"{aux}/reward/ci95_low"], found[f"{aux}/reward/ci95_high"] = low, high

        powers_of_two = [2**power for power in range(n.bit_length())]
        for k in sorted({*powers_of_two, n}):
            found[f"{aux}/pass@{k}"] = _mean_pass_at(k, problems)

        counts = Counter(sample["outcome"] for sample in samples)
        for name in OUTCOMES:
            found[f"{aux}/count/{name}"] = counts[name]
        found[f"{aux}/unscored"] = sum(sample["score"] is None for sample in samples)

        parts = defaultdict(list)
        for sample in samples:
            for name, value in sample["parts"].items():
                parts[name].append(value)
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


def has_failed(sample: Record) -> bool:
    return sample["outcome"] in FAILURE_OUTCOMES.values()


def mean_score(samples: Sequence[Record]) -> float | None:
    """Return the mean over the samples that have a score, or None if none has."""
    scores = [sample["score"] for sample in samples if sample["score"] is not None]
    return statistics.fmean(scores) if scores else None


def scores_by_problem(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """Return the mean of each problem that has one, by data source, for comparing two runs.

    A problem goes by the first part of its id if that is enough, as it does in earlier releases.
    """
    scores: dict[str, dict[str, float]] = {}
    for source, problems in by_source(records).items():
        ids = [samples[0]["problem"] for samples in problems]
        short_ids = [full_id.partition("-")[0] for full_id in ids]
        uses = Counter(short_ids)
        scores[source] = {}
        for full_id, short_id, samples in zip(ids, short_ids, problems, strict=True):
            mean = mean_score(samples)
            if mean is not None:
                scores[source][short_id if uses[short_id] == 1 else full_id] = mean
    return scores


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


def _score_interval(problems: list[Problem]) -> tuple[float, float]:
    """Return the mean's interval, from every failure scoring lowest to every one scoring highest.

    Failures need not be random: a model's wrong answers may be the ones that hang the scorer.
    """
    scores = [sample["score"] for sample in itertools.chain(*problems)]
    scores = [score for score in scores if score is not None]
    worst, best = min(scores), max(scores)
    if worst >= 0 and best <= 1:
        worst, best = 0.0, 1.0

    def interval_if_failures_score(guess: float) -> tuple[float, float]:
        means = []
        for samples in problems:
            guessed = [guess if has_failed(sample) else sample["score"] for sample in samples]
            means.append(statistics.fmean(guessed))
        return interval(means, weights=list(map(len, problems)))

    lows, highs = zip(*map(interval_if_failures_score, (worst, best)), strict=True)
    return min(lows), max(highs)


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
    mean: float  # NaN if nothing could be scored
    interval: tuple[float, float] | None  # None if there is only one problem
    counts: dict[str, int]  # by the names in `OUTCOMES`
    teacher_kl: float | None
    unscored: int = 0  # the samples that the mean leaves out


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
        teacher_kl = line.get(f"{aux}/teacher_kl/mean@{n}")
        unscored = int(line.get(f"{aux}/unscored", 0))
        yield Result(
            source, math.nan if mean is None else mean, bounds, counts, teacher_kl, unscored
        )
