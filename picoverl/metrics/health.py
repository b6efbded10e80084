"""Warnings, once each, for runs that cannot be learning."""

from collections import deque
from collections.abc import Iterator
from typing import Protocol

import torch

from picoverl import distributed, protocols

STEPS = 3  # in a row, since any one step may be unlucky


class HealthSettings(Protocol):
    @property
    def model(self) -> protocols.Model: ...
    @property
    def rollout(self) -> protocols.Rollout: ...
    @property
    def data(self) -> protocols.Data: ...
    @property
    def uses_task_rewards(self) -> bool: ...


class Health:
    def __init__(self, config: HealthSettings) -> None:
        self.config = config
        self.recent: deque[set[str]] = deque(maxlen=STEPS)
        self.said: set[str] = set()
        self.first_entropy: float | None = None

    def warnings(self, metrics: dict[str, float]) -> list[str]:
        """What is new, given one more training step."""
        self.recent.append(set(self._signs(metrics)))
        lasting = set.intersection(*self.recent) if len(self.recent) == STEPS else set()
        new = sorted(lasting - self.said)
        self.said |= lasting
        return [f"warning: for {STEPS} steps, {words}" for words in new]

    def _signs(self, metrics: dict[str, float]) -> Iterator[str]:
        config = self.config  # a fork may leave out any of the metrics
        if config.uses_task_rewards and metrics.get("critic/score/equal_groups") == 1:
            yield (
                "every group's rewards have been equal, so there is nothing to learn from. Check "
                "the scorer, or use prompts that the model sometimes gets right."
            )
        is_builtin = all(name.startswith("builtin:") for name in config.data.train_files)
        may_be_cut = config.rollout.ignore_eos or is_builtin  # their limits are short on purpose
        is_mostly_cut = metrics.get("response_length/clip_ratio", 0) > 0.5
        if is_mostly_cut and config.uses_task_rewards and not may_be_cut:
            yield "most responses have been cut off. Raise data.max_response_length."

        dtypes = {distributed.dtype_of(each) for each in (config.model.dtype, config.rollout.dtype)}
        rounding = 0.005 if dtypes == {torch.float32} else 0.15
        if metrics.get("rollout_corr/logprob_diff_mean", 0) > rounding:
            yield (
                "the engine's and the trainer's log-probabilities have been further apart than "
                "rounding explains. Try model.dtype=float32, or algorithm.rollout_correction."
            )
        if (entropy := metrics.get("actor/entropy")) is None:
            return
        self.first_entropy = entropy if self.first_entropy is None else self.first_entropy
        if entropy < max(0.01, min(0.1, self.first_entropy / 10)):
            yield (
                "the entropy has been near 0: it has collapsed, and the samples hardly differ. "
                "Lower actor.optim.lr, or raise actor.entropy_coeff or actor.clip_ratio_high."
            )
