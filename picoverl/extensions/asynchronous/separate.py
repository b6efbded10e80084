"""separate_async: other ranks generate the next step's samples while these train on this step's.

Each step hands over its first weights, and the next step waits for what was sampled with them. So
the lag is fixed, whichever side is faster. https://arxiv.org/abs/2410.18252
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.metrics.timing import timed
from picoverl.models.offload import local
from picoverl.models.weight_files import Weights
from picoverl.extensions.asynchronous import generators
from picoverl.extensions.asynchronous.bridge import bridge
from picoverl.extensions.asynchronous.colocated import Colocated
from picoverl.schedules.seam import Progress, Trainer
from picoverl.extensions.sft import settings


class Separate(Colocated):
    """It is also the trainer's engine, for validation."""

    def __init__(self, trainer: Trainer, data: ModuleType, rollout: ModuleType) -> None:
        super().__init__(trainer, data, rollout)
        self.link = bridge(modes.generating_ranks(self.config))
        self.dtype = distributed.dtype_of(self.config.rollout.dtype)
        # The step and the version of the job that runs ahead, until its samples are here.
        self.ahead: tuple[int, int] | None = None
        self.is_running, self.seconds = False, 0.0
        # That job's weights. If the run ends before it does, a resumed run does it again.
        self.lagging = {k: torch.empty_like(x, device="cpu") for k, x in self._live().items()}

    def make_engine(self, colocated: Callable[[], Any]) -> Any:
        return self

    def next(self, before: Progress) -> tuple[Any, int]:
        if self.ahead and not self.is_running:
            with self._with_lagging_weights():
                self._start_ahead()
        self._finish_ahead()
        result, version = super().next(before), self.trainer.actor.version
        self.trainer.log.add({"perf/generating_seconds": self.seconds})
        self.seconds = 0.0
        if not all(group.is_finished for group in self.backlog.groups):
            with timed("update_weights"):
                for name, tensor in self._live().items():
                    local(self.lagging[name]).copy_(local(tensor))
                self.ahead = (self.step + 1, version)
                if self.step < self.trainer.setup.steps:
                    self._start_ahead()
        return result

    def advance(self) -> None:
        actor = self.trainer.actor
        job = (self.backlog, (self.sampling, self.step, actor.version))
        self._start(job, actor.weights(self.dtype))
        self.backlog = self._result()

    def generate(self, prompts: Any, sampling: Any, seed: int, weights: Weights) -> Any:
        self._finish_ahead()
        with timed("gen"):
            seconds = self.seconds
            self._start((None, (prompts, sampling, seed)), weights)
            batch, self.seconds = self._result(), seconds
        return batch

    def _start_ahead(self) -> None:
        assert self.ahead
        job = (self.backlog, (self.sampling, *self.ahead))
        self._start(job, self.trainer.actor.weights(self.dtype))
        self.is_running = True

    def _finish_ahead(self) -> None:
        if self.is_running:
            with timed("gen"):
                self.backlog = self._result()
            self.ahead, self.is_running = None, False

    def _start(self, job: Any, weights: Weights | None) -> None:
        self.link.jobs += 1
        self.link.announce(f"job {self.link.jobs}")
        with self._naming_the_cause():
            if self.link.is_member:
                self.link.share(job, 0)
            if weights:
                self.link.send_weights(weights)

    def _result(self) -> Any:
        if self.link.wait_for(generators.FAILURE, f"result {self.link.jobs}") == generators.FAILURE:
            raise generators.failure(self.link)
        self.link.announce(f"fetching {self.link.jobs}")
        with self._naming_the_cause():
            result, seconds = distributed.on_first_rank(lambda: self.link.share(None, 1))
        self.seconds += seconds
        return result

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        """A collective with a rank that has left only says that its connection is closed."""
        try:
            yield
        except RuntimeError:
            if self.link.store.check([generators.FAILURE]):
                raise generators.failure(self.link) from None
            raise

    def _live(self) -> dict[str, Tensor]:
        state = self.trainer.actor.state()
        return {f"lagging/{k}": x for k, x in state.items() if k.startswith("actor/weight/")}

    @contextmanager
    def _with_lagging_weights(self) -> Iterator[None]:
        def swap() -> None:
            for name, tensor in self._live().items():
                live, lagging = local(tensor), local(self.lagging[name])
                kept = live.clone()
                live.copy_(lagging)
                lagging.copy_(kept)

        swap()
        try:
            yield
        finally:
            swap()

    def state(self) -> dict[str, Tensor]:
        return self.lagging if self.ahead else {}

    def state_dict(self) -> dict[str, Any]:
        if not distributed.current_group():  # on the way out, nothing is waited for
            self._finish_ahead()
        return super().state_dict() | {"ahead": self.ahead}

    def close(self) -> None:
        if sys.exception():
            with suppress(RuntimeError):
                self.link.store.set(generators.ABANDONED, "")
            return
        if self.is_running:
            self._result()
        self._start(None, None)
