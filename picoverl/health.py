"""Warnings, once each, for runs that cannot be learning."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from picoverl import distributed

STEPS = 3  # in a row, since any one step may be unlucky


class Health:
    def __init__(self, config: Any) -> None:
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
        config = self.config
        if config.uses_task_rewards and metrics["critic/score/equal_groups"] == 1:
            yield (
                "every group's rewards have been equal, so there is nothing to learn from. Check "
                "the scorer, or use prompts that the model sometimes gets right."
            )
        is_builtin = all(name.startswith("builtin:") for name in config.data.train_files)
        may_be_cut = config.rollout.ignore_eos or is_builtin  # their limits are short on purpose
        is_mostly_cut = metrics["response_length/clip_ratio"] > 0.5
        if is_mostly_cut and config.uses_task_rewards and not may_be_cut:
            yield "most responses have been cut off. Raise data.max_response_length."

        dtypes = {distributed.dtype_of(each.dtype) for each in (config.model, config.rollout)}
        rounding = 0.005 if dtypes == {torch.float32} else 0.15
        if metrics["rollout_corr/logprob_diff_mean"] > rounding:
            yield (
                "the engine's and the trainer's log-probabilities have been further apart than "
                "rounding explains. Try model.dtype=float32, or algorithm.rollout_correction."
            )
        entropy = metrics["actor/entropy"]
        self.first_entropy = entropy if self.first_entropy is None else self.first_entropy
        if entropy < max(0.01, min(0.1, self.first_entropy / 10)):
            yield (
                "the entropy has been near 0: it has collapsed, and the samples hardly differ. "
                "Lower actor.optim.lr, or raise actor.entropy_coeff or actor.clip_ratio_high."
            )
