"""Metrics of a large batch, worked out a few rows at a time.

On the whole batch, a loss's temporaries would take more memory than the batch does, and every rank
would repeat the work. But a fork's metric may be of any kind. So each is tried on a union of
pieces, to see how its pieces combine, and one that fits no rule gets the whole batch after all.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.protocols import Batch

B = TypeVar("B", bound=Batch)
Tensors = dict[str, Tensor]


class _Piece(NamedTuple):
    rows: list[int]
    metrics: dict[str, float]
    tokens: list[int]  # in the mask, and in the loss


def metrics(measure: Callable[[B, Tensors], Tensors], batch: B, outputs: Tensors) -> Tensors:
    """`measure(batch, outputs)`. All ranks call it together."""
    cuts = [list(range(len(batch))[each]) for each in distributed.few_rows(batch.mask)]
    if len(cuts) <= 3:
        return measure(batch, outputs)

    def piece(rows: list[int]) -> _Piece:
        some, device = batch.select(rows), distributed.device()
        in_loss = getattr(some, "loss_weights", None)
        tokens = [x.count_nonzero() for x in (some.mask, some.mask if in_loss is None else in_loss)]
        found = measure(some.to(device), {k: x[rows].to(device) for k, x in outputs.items()})
        return _Piece(rows, {k: float(x) for k, x in found.items()}, list(map(int, tokens)))

    @functools.cache
    def union(*indices: int) -> _Piece:
        return piece([row for index in indices for row in cuts[index]])

    def combined(name: str) -> float | None:
        order = sorted(range(len(cuts)), key=lambda index: abs(pieces[index].metrics[name]))
        tried = sorted({order[0], *order[-2:]})
        trials = _by_each_rule(name, [pieces[index] for index in tried])
        actual, wholes = union(*tried).metrics[name], _by_each_rule(name, pieces)
        fitting = [x for x, trial in zip(wholes, trials, strict=True) if _is_near(trial, actual)]
        agree = fitting and all(_is_near(each, fitting[0], 1e-6) for each in fitting)
        return fitting[0] if agree else None

    pieces = distributed.gather_lists([piece(cuts[i]) for i in distributed.share(len(cuts))])
    if all(each.metrics.keys() == pieces[0].metrics.keys() for each in pieces):
        found = distributed.on_first_rank(lambda: {k: combined(k) for k in pieces[0].metrics})
        if None not in found.values():
            return {name: torch.tensor(value) for name, value in found.items()}
    return measure(batch, outputs)


def _by_each_rule(name: str, pieces: Sequence[_Piece]) -> list[float]:
    values = [each.metrics[name] for each in pieces]
    means = [
        sum(x * count for x, count in zip(values, counts, strict=True)) / max(1, sum(counts))
        for counts in zip(*(each.tokens for each in pieces), strict=True)
    ]
    return [sum(values), *means, max(values), min(values)]


def _is_near(first: float, second: float, at_least: float = 1e-8) -> bool:
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=at_least)
