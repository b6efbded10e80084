"""Warn of settings that the user gave and that have no effect, and refuse such inputs.

A field of config.py says in its type when it has an effect. A section says so for all its fields:

    kl_loss_coef: Annotated[float, only_if("use_kl_loss")] = 0.001
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from operator import attrgetter
from pathlib import Path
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
    key: str = ""  # for `only_if`, the setting that decides, and a value that would do
    wanted: str = ""

    def explain(self, run: Run) -> str:
        if isinstance(self.reason, str):
            return self.reason
        return self.reason(run)


@dataclass(frozen=True)
class Input:
    """Marks a field that names a file or a model. Its conditions must come from `only_if`."""

    must_exist: bool = False  # whether a name that leads nowhere only gets the warning

    def is_named_by(self, value: Any) -> bool:
        if value and self.must_exist:
            return Path(value).expanduser().exists()
        return bool(value)


def only_if(key: str, *values: Any) -> Condition:
    """Declare that a field has an effect only if another setting is on, or has one of `values`."""
    wanted = str(values[0]) if values else "true"
    return Condition(
        lambda run: run.matches(key, values), lambda run: run.describe(key), key, wanted
    )


def unless(key: str, *values: Any) -> Condition:
    """Declare that a field has no effect if another setting is on, or has one of `values`."""
    return Condition(lambda run: not run.matches(key, values), lambda run: run.describe(key))


def warnings(command: Command, plan: Plan, engine: str, on_gpu: bool) -> Iterator[str]:
    """Yield a warning for each given setting that does nothing, or not what was meant."""
    config = command.config
    root = Run(config, plan, engine, on_gpu, section=config)
    for key in command.given:
        for run, condition in itertools.islice(_failing_conditions(key, root), 1):
            yield f"{key} has no effect in this run: {condition.explain(run)}."
    if config.rollout.val_kwargs.n > 1 and not config.rollout.val_temperature:
        yield "rollout.val_kwargs.n gives copies of one greedy response. Set its temperature."
    if config.actor.use_kl_loss and config.actor.kl_loss_type in ("kl", "k1"):
        yield "actor.kl_loss_type=k1 has no gradient on average, so it pulls nowhere. Use k2."


def problems(command: Command, plan: Plan, engine: str, on_gpu: bool) -> Iterator[str]:
    """Refuse an input that the user named and that would be ignored, as its switch was forgotten.

    One whose switch the user turned off on purpose only gets the warning.
    """
    config = command.config
    root = Run(config, plan, engine, on_gpu, section=config)
    for key in command.given:
        fields = list(_fields_down_to(key, root))
        last, kind, name = fields[-1]
        value = getattr(last.section, name)
        if not any(mark.is_named_by(value) for mark in schema.annotations_of(kind, Input)):
            continue
        # A saved config.yaml states every switch, so an argument needs its switch as an argument.
        chosen = command.typed if key in command.typed else command.stated
        for run, condition in _failing_conditions(key, root):
            switch, _ = run.find(condition.key)
            if switch not in chosen:
                yield (
                    f"{last.prefix}{name} would be ignored, since {condition.explain(run)}. "
                    f"Set {switch}={condition.wanted}, or drop it."
                )


def _fields_down_to(key: str, run: Run) -> Iterator[tuple[Run, Any, str]]:
    """Yield each section on the way to a key, with the type and the name of its field."""
    for name in key.split("."):
        yield run, schema.field_types(type(run.section))[name], name
        inner = getattr(run.section, name)
        if not is_dataclass(inner):  # the rest of the key names an item of a dict or a list
            return
        run = replace(run, section=inner, prefix=f"{run.prefix}{name}.")


def _failing_conditions(key: str, root: Run) -> Iterator[tuple[Run, Condition]]:
    """Yield the conditions that keep a key from having an effect, the outermost first."""
    if key.endswith((".enable", ".enabled")):  # it is what turns its section on or off
        return
    for run, kind, _ in _fields_down_to(key, root):
        for condition in schema.annotations_of(kind, Condition):
            if not condition.holds(run):
                yield run, condition
