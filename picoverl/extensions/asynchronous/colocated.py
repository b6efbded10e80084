"""colocate_async: more prompts are in flight than a step needs, and it takes the first to finish.

The others go on under the next weights. No step then waits for the few longest responses.
"""

from __future__ import annotations

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from picoverl import distributed
from picoverl.metrics.timing import timed
from picoverl.extensions.multi_turn.interaction import Dialogue
from picoverl.extensions.asynchronous.backlog import Backlog, Group
from picoverl.schedules.seam import BuiltIn, Progress, Trainer
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Prompt

PREFIX = "training/off_policy"


class Colocated(BuiltIn):
    def __init__(self, trainer: Trainer, data: ModuleType, rollout: ModuleType) -> None:
        super().__init__(trainer, data, rollout)
        values, size = self.values, trainer.setup.prompts.batch_size
        mode, sampler = values["trainer.v1.trainer_mode"], "trainer.v1.sampler.max_off_policy"
        self.in_flight = size + round(size * values[f"trainer.v1.{mode}.num_warmup_batches"])
        waits = values[f"{sampler}_strategy"] == "wait"
        self.backlog = Backlog(size, values[f"{sampler}_threshold"], waits)
        self.sampling = rollout.Sampling(self.config.rollout.n, self.config.rollout.temperature)
        self.unsent: list[tuple[int, int, Any]] = []  # a batch's number, a slot in it, its prompt
        self.next_number: int | None = None
        self.sent = 0

    def next(self, before: Progress) -> tuple[Any, int]:
        self.step, self.dropped = before.step + 1, list[int]()
        if self.next_number is None:  # a synchronous run may have come this far
            self.next_number = before.batches_drawn
        batch, drawn = self.trainer.collect(before.batches_drawn, self._draw)
        self.trainer.log.add(self._metrics(batch))
        return batch, drawn

    def advance(self) -> None:
        engine, actor = self.trainer.engine, self.trainer.actor
        weights = actor.weights(engine.dtype)
        self.backlog.advance(engine, weights, self.sampling, self.step, actor.version)

    def _draw(self, number: int) -> Any:
        old = [each for each in self.backlog.groups if self.backlog.is_too_old(each, self.step)]
        self.dropped += [self.step - each.sent_at for each in old]
        self._remove(old)
        with timed("data"):
            while len(self.backlog.groups) < self.in_flight:
                self._send()
        with timed("gen"):
            if len(self.backlog.ready(self.step)) < self.backlog.size:
                self.advance()
            self._remove(groups := self.backlog.ready(self.step))
            batch = self._as_batch(groups)
        return self.trainer.after_scoring(self.trainer.setup.scorer.score(batch, True), number)

    def _remove(self, groups: list[Group]) -> None:
        gone = {each.serial for each in groups}
        self.backlog.groups = [each for each in self.backlog.groups if each.serial not in gone]

    def _send(self) -> None:
        """With the seeds that a synchronous run would give it."""
        prompts, n = self.trainer.setup.prompts, self.sampling.n
        if not self.unsent:
            number = self.next_number or 0
            self.unsent = [(number, *each) for each in enumerate(prompts.batch(number))]
            self.next_number = number + 1
        number, slot, prompt = self.unsent.pop(0)
        seed = distributed.derive_seed(self.config.trainer.seed, "train", number)
        samples = [
            self.rollout.Conversation.of(prompt, seed, slot, i, self.config) for i in range(n)
        ]
        for index, sample in enumerate(samples):
            sample.dialogue.key = f"{self.sent}-{index}"  # the same on all ranks
        epoch, marks = number // prompts.batches_per_epoch, [list[Any]() for _ in samples]
        self.backlog.groups.append(Group(self.sent, epoch, self.step, prompt, samples, marks))
        self.sent += 1

    def _as_batch(self, groups: list[Group]) -> Any:
        samples = [sample for group in groups for sample in group.samples]
        own = {row: samples[row] for row in distributed.share(len(samples))}
        prompts = [group.prompt for group in groups]
        batch = self.rollout.as_batch(prompts, self.sampling.n, own, self.config)
        versions = pad_sequence([x for group in groups for x in group.versions()], batch_first=True)
        return replace(batch, policy_versions=versions, policy_version=versions[:, 0].long())

    def _metrics(self, samples: Any) -> dict[str, Any]:
        oldest, now = samples.policy_version, self.trainer.actor.version
        newest = samples.policy_versions[torch.arange(len(samples)), samples.lengths - 1]
        series = {
            "trajectory_spans": newest - oldest + 1,
            "trajectory_staleness": now - newest,
            "trajectory_staleness_worst": now - oldest,
            "evicted_samples_staleness": torch.tensor(self.dropped),
        }
        found = {f"{PREFIX}/evicted_samples": torch.tensor(len(self.dropped))}
        for name, x in ((name, x.float()) for name, x in series.items() if len(x)):
            found |= {f"{PREFIX}/{name}/{how}": getattr(x, how)() for how in ("mean", "max", "min")}
        return found

    def state_dict(self) -> dict[str, Any]:
        def plain(sample: Any) -> dict[str, Any]:
            prompt = sample.dialogue.prompt if sample.dialogue.opening else None  # else the group's
            return vars(sample) | {"dialogue": vars(sample.dialogue) | {"prompt": prompt}}

        groups = [
            vars(group) | {"samples": [plain(each) for each in group.samples]}
            for group in self.backlog.groups
        ]
        counts = {"next_number": self.next_number, "sent": self.sent}
        return {"groups": groups, "unsent": self.unsent, **counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def sample(fields: dict[str, Any], prompt: Prompt) -> Any:
            dialogue = Dialogue(
                **fields["dialogue"] | {"prompt": fields["dialogue"]["prompt"] or prompt}
            )
            made = self.rollout.Conversation(dialogue, fields["seed"], fields["room"])
            vars(made).update(fields, dialogue=dialogue)
            return made

        self.backlog.groups = [
            Group(**each | {"samples": [sample(x, each["prompt"]) for x in each["samples"]]})
            for each in state.pop("groups", [])
        ]
        super().load_state_dict(state)
