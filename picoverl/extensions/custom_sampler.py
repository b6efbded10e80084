"""The class that data.sampler names. Rank 0 alone calls it, so it may use any random numbers."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from picoverl import distributed, user_code
from picoverl.errors import ConfigError
from picoverl.prompts.cache import PromptCache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import SamplerConfig

KEY = "data.sampler"




class CustomSampler:
    def __init__(self, cfg: SamplerConfig, cache: PromptCache, rows: Any, seed: int) -> None:
        cls, self.count = user_code.load(KEY, str(cfg.path), cfg.name), len(rows)
        parameters = inspect.signature(cls).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        inputs: dict[str, Callable[[], Any]] = {
            "rows": lambda: [cache.row(row)["columns"] for row in rows],
            "seed": lambda: seed,
        }
        given = {name: get() for name, get in inputs.items() if takes_all or name in parameters}
        try:
            inspect.signature(cls).bind(**given)
            if not callable(getattr(cls, "sample", None)):
                raise TypeError("it has no method sample(step, size)")
            if hasattr(cls, "state_dict") != hasattr(cls, "load_state_dict"):
                raise TypeError("state_dict and load_state_dict go together")
        except TypeError as error:
            raise ConfigError(
                f"{KEY}.name: {cfg.name} does not fit: {error}. It may take rows and seed."
            ) from None
        self.own = cls(**given)

    def sample(self, step: int, size: int) -> Sequence[int]:
        """Its own `step` counts from 1, as those of the metrics do."""
        return distributed.on_first_rank(
            lambda: self._checked(self.own.sample(step + 1, size), size)
        )

    def _checked(self, result: Any, size: int) -> list[int]:
        try:
            indices = [operator.index(each) for each in result]
        except TypeError:
            indices = []
        if len(indices) != size or not all(0 <= each < self.count for each in indices):
            raise RuntimeError(
                f"{KEY}: sample must return {size} indices from 0 to {self.count - 1}, and not "
                f"{repr(result)[:200]}."
            )
        return indices

    def update(self, indices: list[int], scores: list[list[float]]) -> None:
        if hasattr(self.own, "update") and distributed.rank() == 0:
            self.own.update(indices, scores)

    def state_dict(self) -> dict[str, Any]:
        return {"own": self.own.state_dict()} if hasattr(self.own, "state_dict") else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "own" in state and hasattr(self.own, "load_state_dict"):
            self.own.load_state_dict(state["own"])
