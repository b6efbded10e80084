"""Warn of settings that the user gave and that have no effect in this run.

A field of config.py says in its type when it has an effect. A section says so for all its fields:

    kl_loss_coef: Annotated[float, only_if("use_kl_loss")] = 0.001
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from picoverl.settings import schema

if TYPE_CHECKING:
    from config import Config, Plan
    from picoverl.settings.loader import Command


@dataclass(frozen=True)
class Run:
    """What a condition can look at."""

    config: Config
    plan: Plan
    engine: str
    on_gpu: bool
    section: Any  # the dataclass that has the field in question
    prefix: str = ""  # that section's key, with a final dot

    def find(self, key: str) -> tuple[str, Any]:
        """Return a setting's full key and its value. Look in `section` first, then at the root."""
        if hasattr(self.section, key.partition(".")[0]):
            return self.prefix + key, attrgetter(key)(self.section)
        return key, attrgetter(key)(self.config)

    def matches(self, key: str, values: tuple[Any, ...]) -> bool:
        """Return whether a setting has one of these values or, given none, whether it is on."""
        _, value = self.find(key)
        if values:
            return value in values
        return bool(value)

    def describe(self, key: str) -> str:
        full_key, value = self.find(key)
        if value in ((), ""):
            return f"{full_key} is empty"
        if isinstance(value, str):
            return f"{full_key} is {value}"
        return f"{full_key} is {json.dumps(schema.to_tree(value))}"


@dataclass(frozen=True)
class Condition:
    """What must hold for a setting to have an effect, and the reason to give if it does not."""

    holds: Callable[[Run], Any]
    reason: str | Callable[[Run], str]


def only_if(key: str, *values: Any) -> Condition:
    """Declare that a field has an effect only if another setting is on, or has one of `values`."""
    return Condition(lambda run: run.matches(key, values), lambda run: run.describe(key))


def unless(key: str, *values: Any) -> Condition:
    """Declare that a field has no effect if another setting is on, or has one of `values`."""
    return Condition(lambda run: not run.matches(key, values), lambda run: run.describe(key))


def warnings(command: Command, plan: Plan, engine: str, on_gpu: bool) -> Iterator[str]:
    """Yield a warning for each given setting that does nothing, or not what was meant."""
    config = command.config
    for key in command.given:
        if reason := _reason_unused(key, Run(config, plan, engine, on_gpu, section=config)):
            yield f"{key} has no effect in this run: {reason}."
    if config.rollout.val_kwargs.n > 1 and not config.rollout.val_temperature:
        yield "rollout.val_kwargs.n gives copies of one greedy response. Set its temperature."
    if config.actor.use_kl_loss and config.actor.kl_loss_type in ("kl", "k1"):
        yield "actor.kl_loss_type=k1 has no gradient on average, so it pulls nowhere. Use k2."


def _reason_unused(key: str, run: Run) -> str | None:
    """Walk down to a key, and return the reason of the first condition on the way that fails."""
    if key.endswith((".enable", ".enabled")):  # it is what turns its section on or off
        return None
    for name in key.split("."):
        kind = schema.field_types(type(run.section))[name]
        for condition in schema.annotations_of(kind, Condition):
            if condition.holds(run):
                continue
            if isinstance(condition.reason, str):
                return condition.reason
            return condition.reason(run)
        inner = getattr(run.section, name)
        if not is_dataclass(inner):  # the rest of the key names an item of a dict or a list
            break
        run = replace(run, section=inner, prefix=f"{run.prefix}{name}.")
    return None
