"""Turns a command line into overrides, so that `--a.b v` and `a.b=v` are the same thing."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from picoverl.compose.composer import OVERRIDE, Override
from picoverl.compose.values import MAX_SWEEP, Bare, parse_value, sweep
from picoverl.errors import ConfigError, notice
from picoverl.settings import schema
from picoverl.extensions import verl
from picoverl.settings.schema import Setting
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

_HELP = ("-h", "--help")


@dataclass(frozen=True)
class Options:
    """What to do, and from which files."""

    recipe: str | None = None
    """A file in configs/recipe/. The demo runs if there is no recipe and no data.train_files."""
    config_path: str | None = None
    """The folder of your own root file. It is searched before configs/."""
    config_name: str = "ppo_trainer"
    """The root file's name."""
    cfg: Literal["job"] | None = None
    """Print the settings as YAML, and stop."""
    resolve: bool = False
    """With --cfg job: fill in the interpolations."""
    explain: str | None = None
    """Print one setting's value, its help and everything that set it, and stop."""
    check: bool = False
    """Check everything that needs no weights, print the plan, and stop."""
    multirun: bool = False
    """Read key=a,b as values to sweep, and run all their combinations in turn."""


def parse_command_line(
    argv: Sequence[str], defaults: Config, description: str
) -> tuple[Options, list[Override]]:
    """The options, and the settings in the order given. `defaults` is a config dataclass."""
    option_settings = schema.settings(Options())
    known = schema.settings(defaults) | option_settings
    arguments = _split(argv, known)
    flags = [words for words in arguments if _key(words[0]) in known or words[0] in _HELP]
    parsed = _parse_flags(flags, defaults, description) if flags else {}

    options, overrides = {}, []
    for words in arguments:
        key, where = _key(words[0]), " ".join(words)
        if key in parsed:
            override = Override("", key, _as_override(parsed[key].default), where)
        else:
            # tyro cannot know verl's spellings, or the keys under an open-ended setting. Other
            # unknown keys are reported later, together with those from files.
            override = Override("", key, None, where) if key else Override.parse(where)
            setting = known.get(verl.own_name(override.key, known))
            if key or "=" in where:
                texts = words[1:] if key else where.split("=", 1)[1:]
                override = replace(
                    override, value=_value(texts, setting and setting.kind, bool(key))
                )
        if key in option_settings and key != "recipe":
            try:
                options[key] = schema.parse(override.value, known[key].kind)
            except ValueError as error:
                raise ConfigError(f"{where}: {error}") from None
        else:
            overrides.append(override)
    return Options(**options), overrides


def combinations(argv: Sequence[str], defaults: Config) -> list[list[str]] | None:
    """Under --multirun, a command line for each run, with the last setting changing fastest."""
    arguments = _split(
        ["--multirun" if x == "-m" else x for x in argv],
        schema.settings(defaults) | schema.settings(Options()),
    )
    if ["--multirun"] not in arguments:
        return None
    choices = []
    for words in (words for words in arguments if words != ["--multirun"]):
        key, equals, text = words[0].partition("=")
        if len(words) == 2:
            choices.append([[words[0], each] for each in sweep(words[1])])
        else:
            choices.append([[f"{key}={each}"] for each in sweep(text)] if equals else [words])
    if not 0 < math.prod(map(len, choices)) <= MAX_SWEEP:
        raise ConfigError(f"--multirun: a sweep must have from 1 to {MAX_SWEEP} runs.")
    return [[word for words in chosen for word in words] for chosen in itertools.product(*choices)]


def as_overrides(settings: Mapping[str, Any]) -> list[Override]:
    """Of a dict with dotted keys. Its values are taken as they are, and not as spellings."""
    overrides = []
    for key, value in settings.items():
        try:
            overrides.append(Override("", key, _as_override(value), f"{key}={value!r}"[:200]))
        except (ConfigError, TypeError, AttributeError):
            raise ConfigError(f"{key}: a setting cannot hold a {type(value).__name__}.") from None
    return overrides


def _parse_flags(
    flags: list[list[str]], defaults: Config, description: str
) -> dict[str, Setting]:
    """tyro makes the flags and --help of the real dataclasses, and `_rule` reads the words."""
    rules = ConstructorRegistry()
    rules.primitive_rule(_rule)
    unprefixed = tyro.conf.arg(name="")
    both: Any = tuple[Annotated[Options, unprefixed], Annotated[type(defaults), unprefixed]]  # type: ignore[misc]
    with warnings.catch_warnings(action="ignore"):  # that a wired default is not of its type
        options, config = tyro.cli(
            both,
            args=[word for words in flags for word in words],
            default=(Options(), defaults),
            description=description,
            registry=rules,
            config=(tyro.conf.FlagConversionOff, tyro.conf.AvoidSubcommands),
        )
    return schema.settings(config) | schema.settings(options)


def _rule(field: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    """One rule for the types of all settings, so that a flag reads as an override does."""
    if not schema.is_own(field.type):
        return None  # a section, or a type that tyro knows

    def read(words: list[str]) -> Any:
        value = _value(words, field.type)
        try:
            return schema.instance(value, field.type)
        except ValueError:  # an interpolation or verl's spelling, or else the loader will object
            return value

    return PrimitiveConstructorSpec(
        nargs="*",
        metavar=schema.describe(field.type),
        instance_from_str=read,
        is_instance=lambda _: True,  # a default may be an interpolation
        str_from_instance=lambda x: [x if isinstance(x, str) else json.dumps(schema.to_tree(x))],
    )


def _as_override(value: Any) -> Any:
    """In an override, a bare None would delete the key."""
    if isinstance(value, dict):
        return {schema.to_tree(key): _as_override(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_override(each) for each in value]
    if value is None:
        return Bare(None, "null")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, Bare) else schema.to_tree(value)


def _key(word: str) -> str | None:
    return word[2:].replace("-", "_") if word.startswith("--") else None


def _split(argv: Sequence[str], known: dict[str, Setting]) -> list[list[str]]:
    """One list for each override, and one for each flag with its values."""
    arguments: list[list[str]] = []
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--") or word in _HELP:
            arguments.append([word])
            continue
        flag, has_value, value = word.partition("=")
        words = [flag, value] if has_value else [flag]
        setting = known.get(_key(flag) or "")
        if setting and not has_value and not setting.accepts(bool):
            if not rest or rest[0].startswith("--"):
                raise ConfigError(f"{flag} needs a value: {schema.describe(setting.kind)}.")
            words.append(rest.pop(0))
        takes_many = setting is not None and setting.accepts(tuple)
        while rest and (takes_many or len(words) == 1) and _is_value(rest[0]):
            words.append(rest.pop(0))
        arguments.append(words)
    return arguments


def _is_value(word: str) -> bool:
    is_override = OVERRIDE.fullmatch(word) and re.match(r"~|[^/]*=", word)
    return not (is_override or word.startswith("--") or word in _HELP)


def _value(texts: list[str], kind: Any, is_flag: bool = True) -> Any:
    """The words after a flag, or the text after an =, for a setting of this declared type."""

    def parse(text: str) -> Any:
        value = parse_value(text)
        if not (isinstance(value, Bare) and isinstance(value.value, str) and "\\" in text):
            return value
        if is_flag:  # Hydra's escapes are for overrides
            return Bare(text, text)
        if value.value != value.text:
            notice(
                f"warning: as in Hydra, an override reads {text} as {value.value}. To keep the "
                "backslashes, give it as a --flag, or put it in quotes that the shell passes on."
            )
        return value

    if len(texts) > 1:
        return list(map(parse, texts))
    text = texts[0] if texts else "true"
    value = parse(text)
    if not schema.accepts(kind, str):
        return value
    if isinstance(value, list) and schema.accepts(kind, tuple):
        return value
    # Brackets and outer spaces are part of the text of a text setting.
    is_unpadded_scalar = isinstance(value, str) or (isinstance(value, Bare) and value.text == text)
    return value if is_unpadded_scalar else text
