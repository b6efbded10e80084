"""What a validation run says: means with intervals, pass@k, and why answers were not right."""

from __future__ import annotations

import hashlib
import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from picoverl.extensions.media import store
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Prompt

Record = dict[str, Any]  # a sample: see `summaries.sample`
OUTCOMES = ("right", "timed_out", "cut_off", "unparsable", "wrong")
MEAN_KEY = r"val-core/(.*)/reward/mean@\d+"  # its group is the data source
Z = 1.959964


def outcome(score: float, parts: dict[str, float], truncated: bool) -> str:
    """The first of `OUTCOMES` that holds."""
    is_right = parts.get("acc", score) > 0.5
    holds = (is_right, parts.get("timed_out"), truncated, parts.get("unparsable"), True)
    return next(name for name, is_so in zip(OUTCOMES, holds, strict=True) if is_so)


def problem_id(prompt: Prompt) -> str:
    """The same in every run that has this problem, wherever it stands in its file."""
    text = json.dumps([prompt.data_source, prompt.messages, prompt.ground_truth], sort_keys=True)
    text += json.dumps(store.files_in(prompt.ids, "digest")) if store.has_media(prompt.ids) else ""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def interval(values: Sequence[float], weights: Sequence[int] | None = None) -> tuple[float, float]:
    """95% for the mean: Wilson's if the values are all 0 or 1, else Student's."""
    count, mean = _effective_count(weights or [1] * len(values)), statistics.fmean(values, weights)
    if set(values) <= {0, 1}:
        centre = (count * mean + Z**2 / 2) / (count + Z**2)
        reach = Z * math.sqrt(count * mean * (1 - mean) + Z**2 / 4) / (count + Z**2)
        return max(0.0, centre - reach), min(1.0, centre + reach)
    low, high = student_interval(values, weights)
    are_shares = len(values) > 1 and min(values) >= 0 and max(values) <= 1
    return (max(0.0, low), min(1.0, high)) if are_shares else (low, high)


def student_interval(
    values: Sequence[float], weights: Sequence[int] | None = None
) -> tuple[float, float]:
    count, mean = _effective_count(weights or [1] * len(values)), statistics.fmean(values, weights)
    if len(values) < 2:
        return math.nan, math.nan
    freedom = len(values) - 1
    series = Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5559 / freedom**3
    t = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}.get(freedom, series)
    reach = t * statistics.stdev(values) / math.sqrt(count)
    return mean - reach, mean + reach


def _effective_count(weights: Sequence[int]) -> float:
    """Kish's: as many equal weights would give the mean the same variance."""
    return sum(weights) ** 2 / sum(each**2 for each in weights)


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples hold a right one. https://arxiv.org/abs/2107.03374"""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def by_source(records: Sequence[Record], n: int | None = None) -> dict[str, list[Sequence[Record]]]:
    """Each data source's problems, and each problem's `n` samples, in whatever order they come.

    A problem that is in the data twice is there twice. With no `n`, it is there once.
    """
    sources: dict[str, list[Sequence[Record]]] = defaultdict(list)
    unfilled: dict[tuple[str, str | None], list[Record]] = {}
    for record in records:
        source, problem = record["data_source"], record.get("problem")
        samples = unfilled.get((source, problem))
        if samples is None or len(samples) == n:
            samples = unfilled[source, problem] = []
            sources[source].append(samples)
        samples.append(record)
    return sources


def mean_score(samples: Sequence[Record]) -> float:
    return statistics.fmean(sample["score"] for sample in samples)


def metrics(records: Sequence[Record], n: int) -> dict[str, float]:
    found: dict[str, float] = {}
    distinct = by_source(records, None if all("problem" in each for each in records) else n)
    for source, problems in by_source(records, n).items():
        aux, samples = f"val-aux/{source}", [sample for each in problems for sample in each]
        found[f"val-core/{source}/reward/mean@{n}"] = statistics.fmean(map(mean_score, problems))
        # A problem's samples and rows are not independent, so the interval counts problems.
        means, sizes = zip(*((mean_score(x), len(x)) for x in distinct[source]), strict=True)
        found[f"{aux}/reward/ci95_low"], found[f"{aux}/reward/ci95_high"] = interval(means, sizes)
        rights = [sum(sample["outcome"] == "right" for sample in each) for each in problems]
        for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
            found[f"{aux}/pass@{k}"] = statistics.fmean(
                pass_at(min(k, len(each)), right, len(each))
                for each, right in zip(problems, rights, strict=True)
            )
        counts = Counter(sample["outcome"] for sample in samples)
        found |= {f"{aux}/count/{name}": counts[name] for name in OUTCOMES}
        for name in sorted({name for sample in samples for name in sample["parts"]}):
            values = [sample["parts"][name] for sample in samples if name in sample["parts"]]
            found[f"{aux}/{name}/mean@{n}"] = statistics.fmean(values)
    return found


class Result(NamedTuple):
    """One data source's validation, read back from its metrics."""

    source: str
    mean: float
    interval: tuple[float, float] | None  # a single problem has none
    counts: dict[str, int]  # of `OUTCOMES`
    teacher_kl: float | None


def results(line: dict[str, Any]) -> Iterator[Result]:
    for key, mean in line.items():
        if match := re.fullmatch(MEAN_KEY, key, re.DOTALL):
            aux, n = f"val-aux/{match[1]}", key.rpartition("@")[2]
            low, high = (line.get(f"{aux}/reward/ci95_{end}") for end in ("low", "high"))
            interval = None if low is None or high is None or math.isnan(low) else (low, high)
            counts = {name: int(line.get(f"{aux}/count/{name}", 0)) for name in OUTCOMES}
            yield Result(match[1], mean, interval, counts, line.get(f"{aux}/teacher_kl/mean@{n}"))


def spread(count: int, total: int) -> list[int]:
    """Rows to show as examples: from all over the batch, and the same every time."""
    count = min(count, total)
    return [index * total // count for index in range(count)]
