"""Token sequences as a tree, so that what several of them start with is computed once.

A system prompt, then a question, then its responses: each is a segment, which attends to those
above it and to itself. The trainer's pass and the built-in engine both lay out their rows so.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST = 8  # tokens. A shorter common start is not worth a segment of its own


class Segment(NamedTuple):
    """A run of tokens in the packed row. It attends to its prefix, if any, and to itself."""

    length: int
    prefix: int | None = None  # the index of that segment, which may have a prefix in its turn


def path_to(index: int | None, segments: Sequence[Segment]) -> list[int]:
    """The segments that one attends to, in order, and so with itself last."""
    path = []
    while index is not None:
        path.append(index)
        index = segments[index].prefix
    return path[::-1]


def prompt_key(ids: Tensor) -> bytes:
    """Equal only for equal prompts. Sorted by it, prompts that start alike are neighbours."""
    return ids.numpy().tobytes()


def common_length(first: Tensor, second: Tensor) -> int:
    most = min(len(first), len(second))
    differing = (first[:most] != second[:most]).nonzero()
    return int(differing[0]) if len(differing) else most


def cuts(sequences: Sequence[Tensor]) -> list[list[tuple[int, int]]]:
    """For each sequence, its segments: a number that only equal ones share, and where each ends."""
    order = sorted(range(len(sequences)), key=lambda index: prompt_key(sequences[index]))
    common = [common_length(sequences[a], sequences[b]) for a, b in itertools.pairwise(order)]
    found: list[list[tuple[int, int]]] = [[] for _ in sequences]
    numbers, waiting = itertools.count(), [(0, len(order), 0)] if order else []
    while waiting:
        first, last, start = waiting.pop()  # neighbours in `order`, whose start is taken care of
        members = order[first:last]
        end = min(common[first : last - 1], default=len(sequences[members[0]]))
        are_equal = all(len(sequences[index]) == end for index in members)
        if end - start >= (1 if are_equal else SHORTEST):
            number, start = next(numbers), end
            for index in members:
                found[index].append((number, end))
        if not are_equal:
            is_fork = (  # those that end here are equal, and stay together
                common[i - 1] == end < len(sequences[order[i]]) for i in range(first + 1, last)
            )
            edges = [first, *itertools.compress(range(first + 1, last), is_fork), last]
            waiting += [(left, right, start) for left, right in itertools.pairwise(edges)]
    return found


class Row:
    """Each of `sequences`, and then its tail if there are `tails`. Those are never shared."""

    def __init__(self, sequences: Sequence[Tensor], tails: Sequence[Tensor] | None = None) -> None:
        self.segments: list[Segment] = []
        self.last: list[int | None] = []  # for each sequence, the segment that it ends with
        self._tokens: list[Tensor] = []
        self._starts: list[int] = []
        placed: dict[int, int] = {}
        for index, (ids, own_cuts) in enumerate(zip(sequences, cuts(sequences), strict=True)):
            prefix, start = None, 0
            for number, end in own_cuts:
                if number not in placed:
                    placed[number] = self.add(ids[start:end], start, prefix)
                prefix, start = placed[number], end
            self.last.append(prefix if tails is None else self.add(tails[index], start, prefix))

    def add(self, ids: Tensor, position: int, prefix: int | None) -> int:
        self.segments.append(Segment(len(ids), prefix))
        self._tokens.append(ids)
        self._starts.append(position)
        return len(self.segments) - 1

    @property
    def lengths(self) -> Tensor:
        return torch.tensor([segment.length for segment in self.segments])

    def ids(self) -> Tensor:
        return torch.cat(self._tokens)

    def positions(self) -> Tensor:
        lengths = self.lengths
        shifts = torch.tensor(self._starts) - (lengths.cumsum(0) - lengths)
        return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)

    def places(self) -> list[Tensor]:
        """For each sequence with its tail, where its tokens are in the row."""
        own = torch.arange(int(self.lengths.sum())).split(self.lengths.tolist())
        return [torch.cat([own[i] for i in path_to(last, self.segments)]) for last in self.last]
