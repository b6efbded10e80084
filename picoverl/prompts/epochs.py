"""Deals out the training prompts, so that each epoch takes each prompt exactly once.

The epochs form one stream, and a batch takes its next prompts, so it may span two epochs. Only the
last batch of the last epoch can be short. Prompts are known here by their positions, from 0.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from picoverl import distributed
from picoverl.run.stateful import Snapshot

if TYPE_CHECKING:
    from picoverl.run.checkpoints import Checkpoint

Positions = NDArray[np.int64]


def order(count: int, shuffle: bool, *seed: int | str) -> Positions:
    """Return the numbers below `count`, shuffled by this seed or in order."""
    if not shuffle:
        return np.arange(count)
    return torch.randperm(count, generator=distributed.generator(*seed)).numpy()


@dataclass(frozen=True)
class Stream:
    """All that decides which prompts each batch gets. Checkpoints store these fields by name."""

    fingerprint: str  # of the prompts
    count: int
    batch_size: int
    seed: int
    shuffle: bool
    total_epochs: int | None  # None in a run that counts in steps
    skips_remainder: bool = False  # earlier releases left out the rows that filled no batch

    def epoch(self, number: int) -> Positions:
        return order(self.count, self.shuffle, self.seed, "epoch", number)


@dataclass(frozen=True)
class Place:
    """A point in the stream, between two batches. Checkpoints store these fields by name."""

    batch: int = 0  # the number of the next batch
    epochs_begun: int = 0
    queue: Positions = field(default_factory=lambda: np.arange(0))  # what is left of those epochs


class Epochs:
    """A run's batches. They follow from `stream` and `start`, which only a resume changes."""

    def __init__(self, stream: Stream, draws_ahead: bool) -> None:
        self.configured = stream  # by this run's settings, which a checkpoint's may differ from
        self.stream = stream
        self.draws_ahead = draws_ahead
        self.start = self.place = Place()
        # An asynchronous trainer lists here the prompts that it has drawn and not yet trained on.
        self.in_flight: list[int] = []

    def batch(self, number: int) -> list[int]:
        """Return the positions of the prompts in the run's batch with this number, from 0."""
        self._go_to(number)
        return self._deal()

    def epoch_of(self, number: int, position: int | None = None) -> int:
        """Return the epoch, from 0, of a prompt in batch `number`: by default, of its last."""
        self._go_to(number + 1)
        is_still_to_come = position is not None and position in self.place.queue
        return self.place.epochs_begun - (2 if is_still_to_come else 1)

    def total_batches(self) -> int:
        """Return the number of batches that the run has drawn when its last epoch ends."""
        assert self.stream.total_epochs is not None
        count, size, place = self.stream.count, self.stream.batch_size, self.place
        epochs_left = self.stream.total_epochs - place.epochs_begun
        if self.stream.skips_remainder:
            return place.batch + len(place.queue) // size + epochs_left * (count // size)
        return place.batch + math.ceil((len(place.queue) + epochs_left * count) / size)

    def _go_to(self, number: int) -> None:
        if number < self.place.batch:
            self.place = self.start
        while self.place.batch < number:
            self._deal()

    def _deal(self) -> list[int]:
        """Take the next batch from the stream."""
        size, begun, queue = self.stream.batch_size, self.place.epochs_begun, self.place.queue
        if self.stream.skips_remainder and len(queue) < size:
            queue = queue[:0]
        chosen, rest = queue[:size], queue[size:]

        is_last_epoch = begun == self.stream.total_epochs and len(queue) > 0
        if len(np.unique(chosen)) < size and not is_last_epoch:
            if len(np.unique(queue)) < size:
                queue = np.concatenate([queue, self.stream.epoch(begun)])
                begun += 1
            # Where two epochs meet, a prompt that the batch already has waits for the next one.
            _, first_places = np.unique(queue, return_index=True)
            places = np.sort(first_places)[:size]
            chosen, rest = queue[places], np.delete(queue, places)
        self.place = Place(self.place.batch + 1, begun, rest)
        return chosen.tolist()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {
            "stream": asdict(self.stream),
            "start": vars(self.start),
            "next_batch": self.place.batch,
            "in_flight": self.in_flight,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stream = Stream(**state["stream"])
        self.start = self.place = Place(**state["start"])
        self._go_to(state["next_batch"])
        self.in_flight = state["in_flight"]

    def resume(self, checkpoint: Checkpoint) -> None:
        """Go on with the checkpoint's epoch, under this run's settings. Other data starts anew."""
        snapshot = Snapshot.read(checkpoint.path, records=[])
        if "epochs" in snapshot.trees:
            snapshot.restore({"epochs": self})
        else:
            self.load_state_dict(_state_of_release(checkpoint.settings, snapshot, self.configured))
        saved, stream = self.stream, self.configured
        drawn = checkpoint.progress["batches_drawn"]
        if saved.fingerprint != stream.fingerprint:
            self.start_anew(drawn)
            return

        self._go_to(max(drawn, self.place.batch))  # a custom sampler's batches count too
        has_same_size = saved.batch_size == stream.batch_size
        self.stream = replace(stream, skips_remainder=saved.skips_remainder and has_same_size)
        if (saved.seed, saved.shuffle) != (stream.seed, stream.shuffle):
            self._reorder_queue()
        if self.stream != saved:
            self.start = self.place
        if self.in_flight and not (self.draws_ahead and has_same_size):
            self.put_back(drawn)

    def start_anew(self, number: int) -> None:
        """Begin a first epoch, with the batch that has this number."""
        self.stream, self.in_flight = self.configured, []
        self.start = self.place = Place(batch=number)

    def put_back(self, number: int) -> None:
        """Deal the prompts in flight again, starting with the batch that has this number."""
        queue = np.concatenate([np.array(self.in_flight, dtype=np.int64), self.place.queue])
        begun, count = self.place.epochs_begun, self.stream.count
        while begun > (self.stream.total_epochs or math.inf) and len(queue) >= count:
            queue, begun = queue[:-count], begun - 1  # an epoch that the run will not reach
        self.start = self.place = Place(number, begun, queue)
        self.in_flight = []

    def _reorder_queue(self) -> None:
        """Put the rest of the current epoch into the order that the stream now gives it."""
        turn_of = self.stream.epoch(self.place.epochs_begun - 1).argsort()
        queue = self.place.queue
        self.place = replace(self.place, queue=queue[turn_of[queue].argsort()])


def _state_of_release(settings: dict[str, Any], snapshot: Snapshot, now: Stream) -> dict[str, Any]:
    """Return the state of `Epochs` that an earlier release's checkpoint implies."""
    size = settings["data.train_batch_size"]
    if settings["algorithm.filter_groups.enable"]:
        size = settings.get("data.gen_batch_size") or size
    seed = settings["trainer.seed"] if settings["data.seed"] is None else settings["data.seed"]
    stream = asdict(now) | {
        "batch_size": min(size, now.count),
        "seed": seed,
        "shuffle": settings["data.shuffle"],
        "skips_remainder": True,
    }

    backlog: dict[str, Any] = {}
    if settings.get("trainer.v1.trainer_mode") in ("colocate_async", "separate_async"):
        snapshot.records["Prompt"] = dict
        snapshot.restore({"schedule": SimpleNamespace(load_state_dict=backlog.update)})
    prompts = [group["prompt"] for group in backlog.get("groups", [])]
    prompts += [prompt for _, _, prompt in backlog.get("unsent", [])]
    return {
        "stream": stream,
        "start": vars(Place()),
        "next_batch": backlog.get("next_number") or 0,
        "in_flight": [prompt["position"] for prompt in prompts if prompt["position"] < now.count],
    }
