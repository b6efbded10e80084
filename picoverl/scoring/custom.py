"""A scorer from a file of the user's: loading it, calling it, and checking what it returns."""

import inspect
import math
from collections.abc import Awaitable, Mapping, Sequence
from pickle import PicklingError
from typing import Any, Protocol

from picoverl import user_code
from picoverl.errors import ConfigError, first_line, notice
from picoverl.subprocesses.pool import CannotStart, Pool

KEY = "reward.custom_reward_function"
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

Parts = dict[str, float]  # "score", and whatever else the scorer reports


class CustomScorerSettings(Protocol):
    @property
    def path(self) -> str | None: ...
    @property
    def name(self) -> str: ...
    @property
    def reward_kwargs(self) -> dict[str, Any]: ...


def as_parts(result: Any) -> Parts:
    """A scorer's result, checked. Keys whose values are not numbers are left out."""
    entries = result if isinstance(result, Mapping) else {"score": result, "acc": result}
    parts = {
        str(key): float(value)
        for key, value in entries.items()
        if hasattr(value, "__float__")
        and not isinstance(value, str)
        and not getattr(value, "ndim", 0)
    }
    if not math.isfinite(parts.get("score", math.nan)):
        raise ValueError(
            f"The scorer returned {result!r}. Return a finite number, or a dict with a 'score'."
        )
    return parts


class CustomScorer:
    """A batched one takes lists, under the plural names."""

    def __init__(self, cfg: CustomScorerSettings, is_batched: bool) -> None:
        self.path, self.name = str(cfg.path), cfg.name
        self.function = self.loaded = user_code.load(KEY, self.path, self.name)
        self.is_batched, self.extra = is_batched, cfg.reward_kwargs
        self.names = [name + "s" * is_batched for name in ARGUMENTS]
        try:
            inspect.signature(self.function).bind(**dict.fromkeys(self.names), **self.extra)
        except TypeError as error:
            raise ConfigError(
                f"{KEY}: {cfg.name} must take {', '.join(self.names)} and its reward_kwargs, "
                f"but: {error}."
            ) from None

    def pool(self, size: int) -> Pool:
        """Its workers take lists of samples, as `score` does."""
        try:
            return Pool(self.score, size, user_files=[self.path])
        except (CannotStart, PicklingError, AttributeError, TypeError) as error:
            # A file that takes a port or a lock, say, can be imported only once.
            notice(
                f"warning: {KEY}: {first_line(error)} The workers are forks of the rank instead, "
                "and so have none of the threads that the import has started."
            )
            return Pool(self.score, size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not self.loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker imports the file for itself."""
        self.function = self.loaded = user_code.load(KEY, state["path"], state["name"])
        vars(self).update(state)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(*arguments, **options)

    def score(self, samples: Sequence[Sequence[Any]]) -> list[Parts] | Awaitable[list[Parts]]:
        """Each sample is its `ARGUMENTS`. Unless the scorer is batched, there is just one."""

        def checked(result: Any) -> list[Parts]:
            results = list(result) if self.is_batched else [result]
            if len(results) != len(samples):
                raise ValueError(
                    f"The scorer gave {len(results)} scores for {len(samples)} samples."
                )
            return [as_parts(each) for each in results]

        async def awaited(result: Awaitable[Any]) -> list[Parts]:
            return checked(await result)

        values = map(list, zip(*samples, strict=True)) if self.is_batched else samples[0]
        result = self(**dict(zip(self.names, values, strict=True)), **self.extra)
        return awaited(result) if inspect.isawaitable(result) else checked(result)
