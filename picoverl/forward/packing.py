"""Cuts samples into micro-batches, and lays a micro-batch out as one row with no padding."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from picoverl.distributed import Mesh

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




@dataclass(frozen=True)
class Budget:
    """The size of a micro-batch, in packed tokens or in samples."""

    limit: int
    counts_tokens: bool = True


def default_tokens(role: str, on_gpu: bool, longest_prompt: int, preamble: int = 0) -> int:
    """verl's budget on a GPU. On a CPU, a small one that still lets samples share their start.

    `preamble` counts the tokens that different prompts all start with.
    """
    if not on_gpu:
        return longest_prompt + max(512, 4 * preamble)
    return 32768 if role == "critic" else 16384


class Sample(NamedTuple):
    row: int
    group: int  # equal for samples that have the same prompt
    prompt_length: int
    response_length: int
    shared: int = 0  # tokens that its prompt has in common with that of the group before


def plan_micro_batches(samples: Sequence[Sample], budget: Budget, ranks: int) -> list[list[int]]:
    """Rows for each micro-batch; rank r takes the micro-batches r, r + ranks, and so on.

    Every rank gets equally many, because FSDP's collectives must pair up, so some may be empty.
    A sample over the budget runs alone.
    """
    pieces = _cut_groups(samples, budget, ranks)
    rounds = -(-sum(min(cost, budget.limit) for cost, _ in pieces) // (budget.limit * ranks))
    bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(rounds * ranks)]
    for cost, rows in sorted(pieces, reverse=True):  # the largest piece goes to the lightest bin
        if bins[0][1] and bins[0][0] + cost > budget.limit:
            for _ in range(ranks):
                heapq.heappush(bins, (0, []))
        load, held = bins[0]
        heapq.heapreplace(bins, (load + cost, held + rows))
    # Ranks wait for each other in every round, so a round gets bins of like size.
    return [sorted(rows) for _, rows in sorted(bins, reverse=True)]


def _cut_groups(
    samples: Sequence[Sample], budget: Budget, ranks: int
) -> list[tuple[int, list[int]]]:
    """Runs of samples, as (cost, rows). Each piece pays for its own copy of what they share.

    A piece goes on into the next group only where that shares most of its prompt.
    """
    if not budget.counts_tokens:
        samples = [each._replace(response_length=1, shared=0) for each in samples]
    groups: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.group, sample.prompt_length), []).append(sample)
    goes_on = {key: 2 * group[0].shared > key[1] for key, group in groups.items()}
    own_parts = sum(key[1] - group[0].shared for key, group in groups.items() if goes_on[key])
    fair_share = -(-(own_parts + sum(each.response_length for each in samples)) // ranks)
    pieces: list[tuple[int, list[int]]] = []
    for key, group in groups.items():
        prompt_cost = group[0].prompt_length - 1 if budget.counts_tokens else 0
        limit = min(budget.limit, prompt_cost + fair_share)  # one big group must not idle ranks
        more = prompt_cost - group[0].shared if goes_on[key] and pieces else limit + 1
        for sample in group:
            cost, rows = pieces[-1] if pieces else (0, [])
            if cost + more + sample.response_length <= limit:
                pieces[-1] = (cost + more + sample.response_length, [*rows, sample.row])
            else:
                pieces.append((prompt_cost + sample.response_length, [sample.row]))
            more = 0
    return pieces


class Pack:
    """A micro-batch as one row, such as [preamble, question, response, response, question, ...].

    The shift by one happens here and nowhere else. The prompts, each less its last token, make a
    tree. A response's segment is that last token and then the response less its own last token. So
    position t of the segment predicts response token t. Sharing goes by tokens, not by `groups`.

    `candidates` are further ids to score, a row for each response token.
    With sequence parallelism, the tensors hold only slice number `part` of `parts` equal ones.
    """

    def __init__(
        self,
        groups: Sequence[int],
        prompts: Sequence[Tensor],
        responses: Sequence[Tensor],
        device: torch.device,
        part: int = 0,
        parts: int = 1,
        candidates: Tensor | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.part, self.parts, self._mesh = part, parts, mesh
        self.prompts, self.responses = prompts, responses
        shifted = [torch.cat([p[-1:], r])[:-1] for p, r in zip(prompts, responses, strict=True)]
        self.row = row = Row([prompt[:-1] for prompt in prompts], shifted)
        if spare := -int(row.lengths.sum()) % parts:
            row.add(torch.zeros(spare, dtype=torch.int64), 0, None)
        self.segments = row.segments

        def send(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        is_response = torch.isin(torch.arange(len(row.segments)), torch.tensor(row.last))
        predicts = is_response.repeat_interleave(row.lengths).view(parts, -1)
        self.input_ids = send(row.ids().view(parts, 1, -1)[part])
        self.position_ids = send(row.positions().view(parts, 1, -1)[part])
        self.response_index = send(predicts[part].nonzero()[:, 0])
        targets = torch.cat(list(responses))[:, None]
        targets = targets if candidates is None else torch.hstack([targets, candidates])
        before, after = int(predicts[:part].sum()), int(predicts[part + 1 :].sum())
        self.targets = send(targets[before : len(targets) - after])
        self.targets_elsewhere = (before, after)

    @property
    def mesh(self) -> Mesh:
        return self._mesh or Mesh(sp=self.parts)

    def samples(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each prompt and response, with the places in the whole row of their input tokens."""
        return zip(self.prompts, self.responses, self.row.places(), strict=True)
