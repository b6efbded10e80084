"""Decide when to save a checkpoint, if trainer.save_freq leaves that open."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from picoverl import distributed

if TYPE_CHECKING:
    from workers import Learner

LONGEST_GAP_SECONDS = 30 * 60
BYTES_PER_PARAMETER = 12  # a float32 weight and Adam's two moments
BYTES_PER_SECOND = 2e8  # that a rank writes, flushes and checksums, on a modest disk
SHARE_OF_TIME = 0.03  # that saves at the tenths may take


class Autosave:
    """A save is due at every tenth of the run, and after half an hour without one.

    A tenth waits while saving would take too large a share of the time, as it does where a big
    model has a short run. The halfway point never waits.
    """

    def __init__(self, *learners: Learner | None) -> None:
        size = 0
        for learner in filter(None, learners):
            size += BYTES_PER_PARAMETER * sum(weight.numel() for weight in learner.parameters)
        seconds_per_save = size / distributed.size() / BYTES_PER_SECOND
        self.shortest_gap = seconds_per_save / SHARE_OF_TIME
        self.restart(0.0)

    def restart(self, fraction_done: float) -> None:
        """Note that the work up to this fraction of the run is safe."""
        self.saved_tenths = _tenths(fraction_done)
        self.saved_at = time.monotonic()

    def is_due(self, fraction_done: float) -> bool:
        """Return the same answer on every rank, whatever their clocks say."""
        gap = distributed.on_first_rank(lambda: time.monotonic() - self.saved_at)
        tenths = _tenths(fraction_done)
        if gap >= LONGEST_GAP_SECONDS or self.saved_tenths < 5 <= tenths:
            return True
        return tenths > self.saved_tenths and gap >= self.shortest_gap


def _tenths(fraction: float) -> int:
    return int(10 * fraction + 1e-9)  # 10 * 0.7 must not round down to 6
