"""The groups that have been sent and not yet trained on, and how they are brought to an end.

They advance in rounds of a fixed number of tokens. Only counts decide when there are enough, never
the clock, so a run repeats exactly. Partial rollouts: https://arxiv.org/abs/2501.12599
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.models.weight_files import Weights
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Prompt

ROUNDS = 16  # for the longest response
SHORTEST_ROUND = 4  # tokens


@dataclass
class Group:
    serial: int  # in the order of sending
    epoch: int
    sent_at: int  # the step
    prompt: Prompt
    samples: list[Any]  # of `rollout.Conversation`
    # For each sample: a version of the weights, and the sample's length once those were done.
    marks: list[list[tuple[int, int]]]

    @property
    def is_finished(self) -> bool:
        return all(map(is_over, self.samples))

    def versions(self) -> Iterator[Tensor]:
        """For each token of each sample."""
        for marks in self.marks:
            versions, ends = torch.tensor(marks).T
            yield versions.int().repeat_interleave(ends.diff(prepend=ends[:1] * 0))


def is_over(conversation: Any) -> bool:
    """It ends on a whole turn of the model's, which nothing has answered."""
    return len(conversation.ids) % 2 == 1 and not conversation.begun


@dataclass
class Backlog:
    size: int  # groups that are taken at a time
    oldest_age: int | None  # this step, less the one that sent it, plus 1
    waits: bool  # for a group at that age; or else one beyond it is dropped
    groups: list[Group] = field(default_factory=list)

    def is_too_old(self, group: Group, step: int) -> bool:
        is_over_age = self.oldest_age is not None and step - group.sent_at + 1 > self.oldest_age
        return is_over_age and not self.waits

    def ready(self, step: int, is_finished: Callable[[Group], bool] | None = None) -> list[Group]:
        """The oldest finished groups, up to `size`. None passes one that must be waited for."""
        groups = [each for each in self.groups if not self.is_too_old(each, step)]
        chosen, last_epoch, due = list[Group](), None, self._due(step)
        for place, group in enumerate(groups):
            if last_epoch is not None and group.epoch > last_epoch:  # it may repeat a prompt
                break
            if is_finished(group) if is_finished else group.is_finished:
                chosen.append(group)
            elif place < due:
                break
            else:
                last_epoch = group.epoch
        return chosen[: self.size]

    def _due(self, step: int) -> int:
        """How many of the oldest must go now, if no later step is to have more than it can take."""
        if not (self.waits and self.oldest_age):
            return 0
        steps_left = (each.sent_at + self.oldest_age - 1 - step for each in self.groups)
        return max((i + 1 - left * self.size for i, left in enumerate(steps_left)), default=0)

    def advance(
        self, engine: Any, weights: Weights, sampling: Any, step: int, version: int
    ) -> None:
        """Until `step` can take its groups, or all are finished. All ranks call it together."""
        groups = [each for each in self.groups if not self.is_too_old(each, step)]
        places = [(group, index) for group in groups for index in range(len(group.samples))]
        samples = [group.samples[index] for group, index in places]
        replicas, is_reporter = engine.mesh.size("dp"), engine.mesh.rank("tp") == 0
        # A sample keeps its rank, which holds its environment. A group shares one if it can.
        spread = -(-replicas // self.size)
        owners = [(x.serial * spread + index % spread) % replicas for x, index in places]
        own = [row for row, owner in enumerate(owners) if owner == engine.mesh.rank("dp")]
        if engine.interaction:
            engine.interaction.close_all_but([samples[row].dialogue.key for row in own])
        open_rows = torch.tensor([not is_over(each) for each in samples], dtype=torch.int64)
        tokens = max(SHORTEST_ROUND, engine.config.data.max_response_length // ROUNDS)
        touched = set()
        with engine.awake(weights):
            while open_rows.any():
                waiting = {x.serial for x, _ in itertools.compress(places, open_rows.tolist())}
                if len(self.ready(step, lambda x: x.serial not in waiting)) == self.size:  # noqa: B023
                    break
                active = [row for row in own if open_rows[row]][
                    : engine.config.rollout.max_num_seqs
                ]
                for row in active:
                    samples[row].allowance = tokens
                engine.advance([samples[row] for row in active], sampling)
                touched.update(active)
                ended = torch.zeros_like(open_rows)
                ended[[row for row in active if is_over(samples[row]) and is_reporter]] = 1
                open_rows -= distributed.total(ended)
        changed = [(row, _compact(samples[row])) for row in sorted(touched) if is_reporter]
        for row, sample in distributed.gather_lists(changed):
            group, index = places[row]
            group.samples[index] = sample
            group.marks[index].append((version, sum(map(len, sample.ids))))


def _compact(sample: Any) -> Any:
    """A view would travel with all that it is a view of."""
    sample.ids, sample.log_probs = ([x.clone() for x in y] for y in (sample.ids, sample.log_probs))
    return sample
