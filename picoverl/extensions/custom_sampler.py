"""Lets the user's class, which data.sampler names, choose the training prompts."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from picoverl import distributed, user_code
from picoverl.errors import ConfigError

if TYPE_CHECKING:
    from config import SamplerConfig
    from data import Prompts


class CustomSampler:
    """Stands in for `data.Sampler`. Only rank 0 asks the user's object, so that may be random."""

    def __init__(self, cfg: SamplerConfig, prompts: Prompts) -> None:
        sampler_class = user_code.load("data.sampler", str(cfg.path), cfg.name)
        wanted = user_code.accepted_names(sampler_class, ["rows", "seed"])
        arguments: dict[str, Any] = {}
        if "rows" in wanted:  # this reads the whole split into memory
            arguments["rows"] = [prompts.cache.row(row)["columns"] for row in prompts.rows]
        if "seed" in wanted:
            arguments["seed"] = prompts.seed

        if problem := _interface_problem(sampler_class, arguments):
            raise ConfigError(
                f"data.sampler.name: {cfg.name} does not fit: {problem}. It may take rows and seed."
            )
        self.custom = sampler_class(**arguments)
        self.count = len(prompts)

    def sample(self, step: int, size: int) -> Sequence[int]:
        """Return the positions of a batch's prompts. The user's `step` counts from 1."""
        return distributed.on_first_rank(
            lambda: self._checked(self.custom.sample(step + 1, size), size)
        )

    def _checked(self, result: Any, size: int) -> list[int]:
        try:
            indices = list(map(operator.index, result))
        except TypeError:
            indices = []
        if len(indices) != size or min(indices) < 0 or max(indices) >= self.count:
            raise RuntimeError(
                f"data.sampler: sample must return {size} indices from 0 to {self.count - 1}, and "
                f"not {repr(result)[:200]}."
            )
        return indices

    def update(self, indices: list[int], scores: list[list[float]]) -> None:
        if hasattr(self.custom, "update") and distributed.rank() == 0:
            self.custom.update(indices, scores)

    def state_dict(self) -> dict[str, Any]:
        if not hasattr(self.custom, "state_dict"):
            return {}
        return {"own": self.custom.state_dict()}  # the key is part of the checkpoint format

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "own" in state and hasattr(self.custom, "load_state_dict"):
            self.custom.load_state_dict(state["own"])


def _interface_problem(sampler_class: Any, arguments: dict[str, Any]) -> str | None:
    """Return the reason why this class cannot be a sampler, if there is one."""
    try:
        inspect.signature(sampler_class).bind(**arguments)
    except TypeError as error:
        return str(error)
    if not callable(getattr(sampler_class, "sample", None)):
        return "it has no method sample(step, size)"
    if hasattr(sampler_class, "state_dict") != hasattr(sampler_class, "load_state_dict"):
        return "state_dict and load_state_dict go together"
    return None
