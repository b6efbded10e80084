"""Turns a command line into overrides, so that `--a.b v` and `a.b=v` are the same thing."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, make_dataclass, replace
from typing import Annotated, Any, Literal

import tyro

from picoverl import schema, verl
from picoverl.compose import OVERRIDE, Override
from picoverl.errors import ConfigError
from picoverl.schema import Setting
from picoverl.values import Bare, parse_value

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


def parse_command_line(
    argv: Sequence[str], defaults: Any, description: str
) -> tuple[Options, list[Override]]:
    """The options, and the settings in the order given. `defaults` is a config dataclass."""
    option_settings = schema.settings(Options())
    known = schema.settings(defaults) | option_settings
    arguments = _split(argv, known)
    flags = [words for words in arguments if _key(words[0]) in known or words[0] in _HELP]
    given = _run_tyro([word for words in flags for word in words], defaults, description)

    options, overrides = {}, []
    for words in arguments:
        key, where = _key(words[0]), " ".join(words)
        if key is None:
            override = Override.parse(where)
            texts = where.split("=", 1)[1:]
        else:
            # tyro cannot know the keys under an open-ended setting. Other unknown keys are
            # reported later, together with those from files.
            texts = given.get(key, words[1:]) or ["true"]
            override = Override("", key, None, where)
        if texts:
            override = replace(
                override, value=_value(texts, known.get(verl.own_name(override.key)))
            )
        if key in option_settings and key != "recipe":
            try:
                options[key] = schema.parse(override.value, known[key].kind)
            except ValueError as error:
                raise ConfigError(f"{where}: {error}") from None
        else:
            overrides.append(override)
    return Options(**options), overrides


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


def _value(texts: list[str], setting: Setting | None) -> Any:
    if len(texts) > 1:
        return [parse_value(text) for text in texts]
    text, value = texts[0], parse_value(texts[0])
    if setting is None or not setting.accepts(str):
        return value
    # Brackets and outer spaces are part of the text of a text setting.
    is_unpadded_scalar = isinstance(value, str) or (isinstance(value, Bare) and value.text == text)
    return value if is_unpadded_scalar else text


def _run_tyro(flags: list[str], defaults: Any, description: str) -> dict[str, list[str]]:
    """Let tyro match the flags to the fields, or print --help."""
    # It takes a while over each field, so it gets only those that are asked about.
    asked = ("",) if set(flags) & set(_HELP) else tuple(filter(None, map(_key, flags)))
    fields = [*_fields_as_text(Options(), asked), *_fields_as_text(defaults, asked)]
    parsed: Any = tyro.cli(_frozen(fields, description), args=flags)
    found = schema.settings(parsed)
    return {key: each.default for key, each in found.items() if each.default is not None}


def _fields_as_text(section: Any, asked: tuple[str, ...]) -> list[Any]:
    """The section's fields, each to hold the words after its flag, or None if that is absent.

    Values are parsed only after merging, as they may be interpolations. And None tells a flag
    that was not given from one that was given its default value.
    """
    own = schema.settings(section)
    fields: list[Any] = []
    for name, value in vars(section).items():
        if not any(key.partition(".")[0] in ("", name) for key in asked):
            continue
        if name in own:
            shown = value if isinstance(value, str) else json.dumps(value)
            flag = tyro.conf.arg(
                metavar=schema.describe(own[name].kind),
                help=own[name].help,
                help_behavior_hint=f"(default: {shown})",
            )
            fields.append((name, Annotated[list[str] | None, flag, tyro.conf.DisallowNone], None))
        else:
            within = tuple(key.partition(".")[2] for key in asked)
            inner = _frozen(_fields_as_text(value, within), type(value).__doc__)
            fields.append((name, inner, inner()))
    return fields


def _frozen(fields: list[Any], description: str | None) -> type:
    namespace = {"__doc__": description, "__module__": "builtins"}  # so tyro seeks no source file
    return make_dataclass("Flags", fields, namespace=namespace, frozen=True)
