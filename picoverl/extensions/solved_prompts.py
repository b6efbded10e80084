"""Retires the prompts that the policy has solved, since they cost samples and teach little.

This is No-Positive-Resampling, from ScaleRL: https://arxiv.org/abs/2510.13786
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

import rewards
from config import SamplerConfig
from data import Batch, Sampler, SamplerFinished
from picoverl.errors import notice
from picoverl.prompts.epochs import Epochs


def passes(batch: Batch, cfg: SamplerConfig) -> Tensor:
    """Return [B]: 1 for each sample that passes, and 0 for the others.

    A failed sample does not pass. Leaving it out would let one lucky sample retire its prompt.
    """
    has_passed = rewards.score_part(batch, cfg.pass_metric, "data.sampler.pass_metric") >= 1
    return (has_passed & ~batch.has_failed()).double()


class RetiringSampler(Sampler):
    """Goes round the unsolved prompts, in each epoch's order. Its batches are always full.

    Every rank sees every score, so their samplers agree without a collective.
    """

    def __init__(self, epochs: Epochs, pass_rate: float) -> None:
        super().__init__(epochs)
        self.stream = epochs.configured
        self.pass_rate = pass_rate
        self.is_solved = np.zeros(self.stream.count, dtype=bool)
        self.rounds_begun = 0
        self.queue = np.arange(0)  # the positions that are left of the current round

    def sample(self, step: int, size: int) -> Sequence[int]:
        """Return the next unsolved prompts. They repeat only if fewer than `size` are left."""
        if self.is_solved.all():
            notice(f"All {self.stream.count} training prompts are solved, so the run ends.")
            raise SamplerFinished
        if self.rounds_begun == 0:  # a resumed run may have had another sampler so far
            self.rounds_begun, drawn = divmod(step * size, self.stream.count)
            self._begin_round(postponed=[])
            self.queue = self.queue[drawn:]
        chosen: list[int] = []
        while len(chosen) < size:
            if len(self.queue) == 0:
                self._begin_round(postponed=chosen)
            unsolved = self.queue[~self.is_solved[self.queue]]
            missing = size - len(chosen)
            chosen += unsolved[:missing].tolist()
            self.queue = unsolved[missing:]
        return chosen

    def _begin_round(self, postponed: list[int]) -> None:
        """Queue every prompt again. Those that the batch already has go last."""
        order = self.stream.epoch(self.rounds_begun)
        is_postponed = np.isin(order, postponed)
        self.queue = np.concatenate([order[~is_postponed], order[is_postponed]])
        self.rounds_begun += 1

    def update(self, indices: list[int], scores: list[list[float]]) -> None:
        """Retire each prompt whose samples pass often enough. `scores` come from `passes`."""
        for index, group in zip(indices, scores, strict=True):
            if fmean(group) >= self.pass_rate:
                self.is_solved[index] = True

    def metrics(self) -> dict[str, float]:
        return {"train/retired_prompts": int(self.is_solved.sum())}

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Its keys are part of the checkpoint format."""
        return {
            "fingerprint": self.stream.fingerprint,
            "is_solved": self.is_solved,
            "rounds_begun": self.rounds_begun,
            "queue": self.queue,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "is_solved" not in state or state["fingerprint"] != self.stream.fingerprint:
            return  # it is another sampler's, or about other rows
        self.is_solved = state["is_solved"].copy()
        self.rounds_begun = state["rounds_begun"]
        self.queue = state["queue"]
