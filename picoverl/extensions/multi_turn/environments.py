"""The class that rollout.multi_turn.environment names: what it asks for, and what it offers."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection
from typing import Any

from picoverl import user_code
from picoverl.errors import ConfigError, did_you_mean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import EnvironmentConfig
    from data import Prompt

KEY = "rollout.multi_turn.environment"
INPUTS = ("data_source", "ground_truth", "extra_info", "messages", "seed")
_NO_TOOLS = ("reset", "get_reward", "close")


class EnvironmentClass:
    def __init__(self, cfg: EnvironmentConfig) -> None:
        self.name, self.cls = cfg.name, user_code.load(KEY, str(cfg.path), cfg.name)
        public = inspect.getmembers(self.cls, inspect.isroutine)
        self.methods = {name: each for name, each in public if not name.startswith("_")}
        self.has_step = "step" in self.methods
        self.resets = getattr(cfg, "call_reset", False)  # an older fork has no such setting
        # Beside a step, a get_reward may be the class's own helper.
        self.is_asked_for_reward = "get_reward" in self.methods and (
            self.resets or not self.has_step
        )
        self.tools = {
            k: x for k, x in self.methods.items() if not (self.has_step or k in _NO_TOOLS)
        }
        self.is_async = any(
            inspect.iscoroutinefunction(each)
            for each in ([self.methods["step"]] if self.has_step else self.tools.values())
        )
        self.inputs = _wanted(self.cls, INPUTS)
        try:
            inspect.signature(self.cls).bind(**dict.fromkeys(self.inputs))
            if not (self.has_step or self.tools or self.is_asked_for_reward):
                raise TypeError("it has no method step(message), nor any to use as a tool")
            if self.resets and "reset" not in self.methods:
                raise TypeError("call_reset is set, and it has no method reset")
        except TypeError as error:
            raise ConfigError(
                f"{KEY}.name: {self.name} does not fit: {error}. It must be a class, and may take "
                f"any of {', '.join(INPUTS)}."
            ) from None
        self.columns: set[str] = set()

    def check_reset(self, columns: Collection[str]) -> None:
        """`columns` are those of all the data."""
        self.columns, known = set(columns), [*INPUTS, *columns]
        signature = inspect.signature(self.methods["reset"]) if self.resets else inspect.Signature()
        for each in list(signature.parameters.values())[1:]:
            is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if is_named and each.default is each.empty and each.name not in known:
                raise ConfigError(
                    f"{KEY}: reset takes {each.name}, which is no column."
                    f"{did_you_mean(each.name, known)} It may take {', '.join(known)}."
                )

    def arguments(self, prompt: Prompt, seed: int) -> tuple[dict[str, Any], ...]:
        """For `__init__`, and for `reset`."""
        own = {name: seed if name == "seed" else getattr(prompt, name) for name in INPUTS}
        known = dict.fromkeys(self.columns) | getattr(prompt, "columns", {}) | own
        for_reset = _wanted(self.methods["reset"], known) if self.resets else []
        return tuple({k: copy.deepcopy(known[k]) for k in x} for x in (self.inputs, for_reset))


def _wanted(function: Callable[..., Any], names: Collection[str]) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in names if name != "self" and (takes_all or name in parameters)]
