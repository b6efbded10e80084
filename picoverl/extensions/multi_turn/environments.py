"""Checks the class that rollout.multi_turn.environment names, and manages its instances."""

import copy
import functools
import inspect
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from config import EnvironmentConfig
from picoverl import user_code
from picoverl.errors import ConfigError, did_you_mean, notice
from picoverl.extensions.multi_turn import tools
from picoverl.extensions.multi_turn.isolation import (
    EnvironmentProxy,
    Function,
    InProcesses,
    Isolation,
)
from picoverl.runner.calls import Outcome

if TYPE_CHECKING:
    from picoverl.extensions.multi_turn.interaction import Dialogue

KEY = "rollout.multi_turn.environment"
INPUTS = ("data_source", "ground_truth", "extra_info", "messages", "seed")  # `__init__` takes any
_NOT_TOOLS = ("reset", "get_reward", "close")


class Environments:
    """The user's class, and an instance of it for each conversation that is under way.

    A class either has `step`, or is in TRL's form: its methods are tools, and it has `get_reward`.
    """

    def __init__(self, cfg: EnvironmentConfig, isolation: Isolation) -> None:
        assert cfg.path
        self.isolation = isolation
        self.instances: dict[str, Any] = {}  # by their dialogues' keys
        self.columns: set[str] = set()  # of the data

        user_class = user_code.load(KEY, cfg.path, cfg.name)
        self.make_instance = user_class
        if isinstance(isolation, InProcesses):
            self.make_instance = functools.partial(EnvironmentProxy, cfg.path, cfg.name)
        self.init_names = user_code.accepted_names(user_class, INPUTS)

        self.methods = {}  # the public ones
        for name, method in inspect.getmembers(user_class, inspect.isroutine):
            if not name.startswith("_"):
                self.methods[name] = method
        self.calls_reset = cfg.call_reset
        self.has_step = "step" in self.methods
        # In a class with a step, get_reward may be just a helper of that step.
        may_ask_for_reward = self.calls_reset or not self.has_step
        self.calls_get_reward = may_ask_for_reward and "get_reward" in self.methods
        self.action_names = ["step"]  # the methods that the model's turns lead to
        if not self.has_step:
            self.action_names = [name for name in self.methods if name not in _NOT_TOOLS]
        actions = map(self.methods.get, self.action_names)
        self.is_async = any(map(inspect.iscoroutinefunction, actions))
        self._check_class(user_class, cfg.name)

    def _check_class(self, user_class: Any, name: str) -> None:
        try:
            inspect.signature(user_class).bind(**dict.fromkeys(self.init_names))
            if not (self.action_names or self.calls_get_reward):
                raise TypeError("it has no method step(message), nor any to use as a tool")
            if self.calls_reset and "reset" not in self.methods:
                raise TypeError("call_reset is set, and it has no method reset")
        except TypeError as error:
            raise ConfigError(
                f"{KEY}.name: {name} does not fit: {error}. It must be a class, and may take "
                f"any of {', '.join(INPUTS)}."
            ) from None
        if "reset" in self.methods and not self.calls_reset:
            notice(f"warning: {name} has a reset, which only {KEY}.call_reset calls.")

    def check_columns(self, columns: Collection[str]) -> None:
        """Note the data's columns, and raise if `reset` needs an argument that none supplies."""
        self.columns = set(columns)
        if not self.calls_reset:
            return
        known = [*INPUTS, *columns]
        for name in user_code.required_names(self.methods["reset"])[1:]:  # the first is self
            if name not in known:
                raise ConfigError(
                    f"{KEY}: reset takes {name}, which is no column."
                    f"{did_you_mean(name, known)} It may take {', '.join(known)}."
                )

    def tools(self) -> list[tools.Tool]:
        """Return the methods that the model can call as tools."""
        if self.has_step:
            return []
        found = []
        for name in self.action_names:
            method = self.methods[name]
            found.append(tools.Tool("method", KEY, tools.schema_of(KEY, method), method))
        return found

    # The life of an instance

    def open(self, dialogue: "Dialogue") -> str:
        """Make the dialogue's instance if it has none, and return the text from its `reset`."""
        if dialogue.key in self.instances:
            return dialogue.opening
        if dialogue.history:
            self._restore(dialogue)
            return dialogue.opening

        inputs = self._inputs(dialogue)
        init_arguments = {name: copy.deepcopy(inputs[name]) for name in self.init_names}
        self._make(dialogue, init_arguments)
        dialogue.history.append(("__init__", [], init_arguments))
        if not self.calls_reset:
            return ""

        reset_arguments = {}
        for name in user_code.accepted_names(self.methods["reset"], inputs):
            if name != "self":  # a column may have this name
                reset_arguments[name] = copy.deepcopy(inputs[name])
        dialogue.history.append(("reset", [], reset_arguments))
        reset = self._bound(dialogue, "reset", [], reset_arguments)
        text = self._run_or_raise(dialogue, reset, f"The reset of {KEY}")
        if text is None:
            return ""
        return user_code.as_text(text)

    def _inputs(self, dialogue: "Dialogue") -> dict[str, Any]:
        """Return all that the instance may ask for. A column that its row lacks is None."""
        prompt = dialogue.prompt
        return {
            **dict.fromkeys(self.columns),
            **prompt.columns,
            "data_source": prompt.data_source,
            "ground_truth": prompt.ground_truth,
            "extra_info": prompt.extra_info,
            "messages": prompt.messages,
            "seed": dialogue.seed,
        }

    def _make(self, dialogue: "Dialogue", arguments: dict[str, Any]) -> None:
        make = functools.partial(self.make_instance, **copy.deepcopy(arguments))
        self.instances[dialogue.key] = self._run_or_raise(dialogue, make, f"Making {KEY}")
        dialogue.environment = True

    def _restore(self, dialogue: "Dialogue") -> None:
        """Rebuild the instance of a dialogue from a checkpoint, by repeating its calls."""
        (_, _, init_arguments), *calls = dialogue.history
        self._make(dialogue, init_arguments)
        for name, args, kwargs in calls:
            method = self._bound(dialogue, name, args, kwargs)
            self.isolation.run_method(dialogue.key, method, self.is_async and name == "reset")

    def act(self, dialogue: "Dialogue", name: str, /, *args: Any, **kwargs: Any) -> Outcome:
        """Call `step`, or a method that is a tool, and record the call."""
        dialogue.history.append((name, list(args), kwargs))
        method = self._bound(dialogue, name, list(args), kwargs)
        return self.isolation.run_method(dialogue.key, method)

    def final_reward(self, dialogue: "Dialogue") -> float:
        """Return the result of `get_reward`, or 0 if that is not to be called."""
        if not self.calls_get_reward or dialogue.is_lost:
            return 0.0
        get_reward = self._bound(dialogue, "get_reward", [], {})
        reward = self._run_or_raise(dialogue, get_reward, f"The get_reward of {KEY}")
        if not (hasattr(reward, "__float__") and math.isfinite(reward)):
            raise RuntimeError(
                f"{KEY}: on {dialogue.prompt.origin}, get_reward returned {reward!r}. "
                "Return a finite number."
            )
        return float(reward)

    def close(self, key: str, is_lost: bool) -> Outcome:
        """Forget an instance, and call its `close` unless its process has died."""
        instance = self.instances.pop(key, None)
        if is_lost or not hasattr(instance, "close"):
            return Outcome()
        return self.isolation.run_method(key, instance.close, on_event_loop=self.is_async)

    def _bound(
        self, dialogue: "Dialogue", name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Function:
        """Bind a method to a copy of its arguments, so that it cannot change the history."""
        method = getattr(self.instances[dialogue.key], name)
        return functools.partial(method, *args, **copy.deepcopy(kwargs))

    def _run_or_raise(self, dialogue: "Dialogue", function: Function, what: str) -> Any:
        """Make a call without which there is no sample, so that its failure ends the run."""
        outcome = self.isolation.run_method(dialogue.key, function, on_event_loop=self.is_async)
        if outcome.error:
            raise RuntimeError(f"{what} failed on {dialogue.prompt.origin}.") from outcome.error
        return outcome.value
