"""A reward function of the user's, in verl's form or in TRL's. Its parameters say what it gets.

This runs in the worker processes, and so imports no torch.
"""

import inspect
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from picoverl import user_code
from picoverl.errors import ConfigError, did_you_mean
from picoverl.scoring.results import BadResult, Result, as_json, as_result

KEY = "reward.custom_reward_function"
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")  # verl's
ON_REQUEST = ("prompt", "prompt_ids", "response_ids", "finish_reason")
OF_THE_CALL = ("split", "step")  # no lists, even where all else is
TRL_LISTS = ("prompts", "completions", "completion_ids")
TRL_OTHERS = ("trainer_state", "log_extra", "log_metric")


class TrainerState(NamedTuple):
    """As much of TRL's as reward functions read."""

    global_step: int = 0  # steps done
    max_steps: int = 0


class Call(NamedTuple):
    arguments: dict[str, Any]
    lengths: list[int]  # of its samples' responses


class RewardFunction:
    """`manager` is reward.reward_manager.name, and `extra` are the reward_kwargs."""

    def __init__(self, path: str, name: str, manager: str, extra: dict[str, Any]) -> None:
        self.path, self.name, self.extra = path, name, extra
        self.function = self.loaded = user_code.load(KEY, path, name)
        parameters = inspect.signature(self.function).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.named = [each.name for each in named if each.name not in extra]
        self.required = [x.name for x in named if x.default is x.empty and x.name not in extra]
        self.is_trl = "completions" in self.named or "completion_ids" in self.named
        self.scope = manager if manager in ("group", "batch") else "sample"
        self.scope = "group" if self.is_trl and self.scope == "sample" else self.scope
        callables = (self.function, type(self.function).__call__)
        self.is_async = any(map(inspect.iscoroutinefunction, callables))
        self.columns: set[str] = set()  # of all the data, as far as it is known
        try:
            inspect.signature(self.function).bind(**dict.fromkeys(self.named), **extra)
        except TypeError as error:
            raise ConfigError(
                f"{KEY}: {name} must take its inputs and its reward_kwargs by name, but: {error}."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not self.loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker imports the file for itself."""
        self.function = self.loaded = user_code.load(KEY, state["path"], state["name"])
        vars(self).update(state)

    def _source(self, name: str, columns: Collection[str]) -> tuple[str, bool] | None:
        """The input that a parameter stands for, and whether that is a column."""
        own = (*ARGUMENTS, *ON_REQUEST, *OF_THE_CALL)
        if self.is_trl and name in (*TRL_LISTS, *TRL_OTHERS):
            return name, False
        if name in columns and (name not in own or (self.is_trl and name != "prompt")):
            return name, True
        singular = name.removesuffix("s") if self.scope != "sample" and name not in own else name
        return (singular, singular not in own) if singular in (*own, *columns) else None

    def check_inputs(self) -> None:
        known = [*ARGUMENTS, *ON_REQUEST, *OF_THE_CALL, *sorted(self.columns)]
        for name in self.required:
            if self._source(name, self.columns) is None:
                raise ConfigError(
                    f"{KEY}: {self.name} takes {name}, which is no column and none of its "
                    f"reward_kwargs.{did_you_mean(name, known)} It may take {', '.join(known)}; "
                    "for lists, set reward.reward_manager.name to group or batch."
                )

    def sources(self, columns: Collection[str]) -> dict[str, tuple[str, bool]]:
        """For each argument that it gets, given the columns of a call's rows."""
        columns, names = {*self.columns, *columns}, list(self.named)
        if self.takes_all and self.is_trl:
            names += [*TRL_LISTS, *TRL_OTHERS, *sorted(columns - {"prompt", "completion"})]
        elif self.takes_all:
            names += [name + "s" * (self.scope != "sample") for name in ARGUMENTS]
        found = {name: self._source(name, columns) for name in names if name not in self.extra}
        return {name: source for name, source in found.items() if source}

    def __call__(self, call: Call) -> Any:
        """A result for each of its samples, or an awaitable for those."""
        logged: list[dict[str, Any]] = [{} for _ in call.lengths]

        def log_extra(name: str, values: Sequence[Any]) -> None:
            for own, value in zip(logged, values, strict=True):
                own[name] = value

        def log_metric(name: str, value: float) -> None:
            log_extra(name, [float(value)] * len(logged))

        async def later(pending: Any) -> list[Result]:
            return self._checked(await pending, call, logged)

        loggers = {"log_extra": log_extra, "log_metric": log_metric} if self.is_trl else {}
        loggers = {name: each for name, each in loggers.items() if name in call.arguments}
        value = self.function(**call.arguments | loggers, **self.extra)
        return later(value) if inspect.isawaitable(value) else self._checked(value, call, logged)

    def _checked(self, value: Any, call: Call, logged: list[dict[str, Any]]) -> list[Result]:
        values = [value] if self.scope == "sample" else value
        is_list = hasattr(values, "__iter__") and not isinstance(values, str | dict)
        if not is_list or len(values := list(values)) != len(call.lengths):
            gave = f"{len(values)} scores" if is_list else repr(value)[:200]
            raise BadResult(f"{self.name} gave {gave} for {len(call.lengths)} samples.")
        results = []
        for own, tokens, extras in zip(values, call.lengths, logged, strict=True):
            is_nan = self.is_trl and isinstance(own, float) and math.isnan(own)
            result = Result({}) if own is None or is_nan else as_result(own, tokens)
            result.parts |= {name: x for name, x in extras.items() if isinstance(x, float)}
            result.info |= as_json({k: x for k, x in extras.items() if not isinstance(x, float)})
            results.append(result)
        return results
