"""Cuts samples into micro-batches, and lays a micro-batch out as one row with no padding."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from picoverl.distributed import Mesh


@dataclass(frozen=True)
class Budget:
    """The size of a micro-batch, in packed tokens or in samples."""

    limit: int
    counts_tokens: bool = True


def default_tokens(role: str, on_gpu: bool, longest_prompt: int) -> int:
    """verl's budget on a GPU. On a CPU, a small one that still lets a group share its prompt."""
    if not on_gpu:
        return longest_prompt + 512
    return 32768 if role == "critic" else 16384


class Sample(NamedTuple):
    row: int
    group: int  # equal for samples that have the same prompt
    prompt_length: int
    response_length: int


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
    """Pieces of groups, as (cost, rows). Each piece pays for its own copy of the prompt."""

    def own_cost(sample: Sample) -> int:
        return sample.response_length if budget.counts_tokens else 1

    fair_share = -(-sum(map(own_cost, samples)) // ranks)
    pieces: list[tuple[int, list[int]]] = []
    groups: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.group, sample.prompt_length), []).append(sample)
    for group in groups.values():
        prompt_cost = group[0].prompt_length - 1 if budget.counts_tokens else 0
        limit = min(budget.limit, prompt_cost + fair_share)  # one big group must not idle ranks
        cost, rows = prompt_cost, list[int]()
        for sample in group:
            if rows and cost + own_cost(sample) > limit:
                pieces.append((cost, rows))
                cost, rows = prompt_cost, []
            cost += own_cost(sample)
            rows.append(sample.row)
        pieces.append((cost, rows))
    return pieces


def prompt_key(ids: Tensor) -> bytes:
    """Equal only for equal prompts."""
    return ids.numpy().tobytes()


class Segment(NamedTuple):
    """A run of tokens in the packed row. It attends to its prefix, if any, and to itself."""

    length: int
    prefix: int | None = None  # the index of that segment


def path_to(index: int | None, segments: Sequence[Segment]) -> list[int]:
    """The segments that one attends to, in order, and so with itself last."""
    path = []
    while index is not None:
        path.append(index)
        index = segments[index].prefix
    return path[::-1]


class Pack:
    """A micro-batch as one row: [prefix, response, response, ..., prefix, response, ...].

    The shift by one happens here and nowhere else. A prefix is a prompt less its last token, and
    is computed once for the samples of a group that have that very prompt. A response's segment
    is that last token and then the response less its own last token. So position t of the segment
    predicts response token t.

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
        self.pairs = list(zip(prompts, responses, strict=True))
        self.last_segments: list[int] = []  # of each sample
        self.segments: list[Segment] = []
        tokens, starts, is_response = [], [], []

        def add(ids: Tensor, start: int, prefix: int | None, predicts: bool) -> None:
            self.segments.append(Segment(len(ids), prefix))
            tokens.append(ids)
            starts.append(start)
            is_response.append(predicts)

        prefix_of: dict[tuple[int, bytes], int] = {}
        for group, prompt, response in zip(groups, prompts, responses, strict=True):
            key = (group, prompt_key(prompt))
            if key not in prefix_of and len(prompt) > 1:
                prefix_of[key] = len(self.segments)
                add(prompt[:-1], 0, None, predicts=False)
            shifted = torch.cat([prompt[-1:], response])[:-1]
            self.last_segments.append(len(self.segments))
            add(shifted, len(prompt) - 1, prefix_of.get(key), predicts=True)

        if spare := -sum(segment.length for segment in self.segments) % parts:
            add(torch.zeros(spare, dtype=torch.int64), 0, None, predicts=False)

        def send(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        lengths = torch.tensor([segment.length for segment in self.segments])
        shifts = torch.tensor(starts) - (lengths.cumsum(0) - lengths)
        positions = torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)
        predicts = torch.tensor(is_response).repeat_interleave(lengths).view(parts, -1)
        self.input_ids = send(torch.cat(tokens).view(parts, 1, -1)[part])
        self.position_ids = send(positions.view(parts, 1, -1)[part])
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
        """Each prompt and response, with the places in the whole row of all but their last token."""
        lengths = [segment.length for segment in self.segments]
        places = torch.arange(sum(lengths)).split(lengths)
        for pair, last in zip(self.pairs, self.last_segments, strict=True):
            yield *pair, torch.cat([places[index] for index in path_to(last, self.segments)])
