"""Turn a command line into overrides, so that `--a.b v` and `a.b=v` mean the same.

An *argument* here is a list of words: an override alone, or a flag with its values.
"""

from __future__ import annotations

import inspect
import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from picoverl.compose.composer import OVERRIDE, Override
from picoverl.compose.values import MAX_SWEEP, Bare, parse_value, sweep
from picoverl.errors import ConfigError
from picoverl.settings import backslashes, schema, secrets
from picoverl.settings.schema import Setting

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
    argv: Sequence[str], defaults: Config, rename: Callable[[str], str]
) -> tuple[Options, list[Override]]:
    """Return the options, and the settings in the order given.

    `rename` returns our name for a key that is not one of ours, so that its type can be found.
    """
    settings, option_settings = schema.settings(defaults), schema.settings(Options)
    known = settings | option_settings
    arguments = _split(argv, known)
    # tyro cannot know verl's spellings, or the keys inside a dict setting. It also takes half a
    # second, which a command line with only overrides and options need not wait for.
    setting_flags = []
    for words in arguments:
        if _flag_key(words[0]) in settings or words[0] in _HELP:
            setting_flags += words
    parsed = _parse_with_tyro(setting_flags, defaults)

    options, overrides = {}, []
    for words in arguments:
        key, typed = _flag_key(words[0]), " ".join(words)
        where = secrets.shorten(typed)
        override = _parse_argument(words, known, rename)
        backslashes.refuse_lost_backslashes(override.value, override.key, where)
        value = _override_value(parsed[key]) if key in parsed else override.value
        value = backslashes.with_escapes_read(value, override.key, typed)
        override = replace(override, value=value, where=where)
        if key in option_settings and key != "recipe":  # a recipe is chosen as Hydra's groups are
            try:
                options[key] = schema.parse(override.value, known[key].kind)
            except ValueError as error:
                raise ConfigError(f"{where}: {error}") from None
        else:
            overrides.append(override)
    return Options(**options), overrides


def as_overrides(settings: Mapping[str, Any]) -> list[Override]:
    """Return an override for each item of a dict with dotted keys. Its texts are not parsed."""
    overrides = []
    for key, value in settings.items():
        try:
            where = secrets.shorten(f"{key}={value!r}")[:200]
            overrides.append(Override("", key, _override_value(value), where))
        except (ConfigError, TypeError, AttributeError):
            raise ConfigError(f"{key}: a setting cannot hold a {type(value).__name__}.") from None
    return overrides


def sweep_command_lines(argv: Sequence[str], root: type[Config]) -> list[list[str]]:
    """Return a command line for each run of --multirun, with the last setting changing fastest.

    Without --multirun, the list is empty.
    """
    argv = [{"-m": "--multirun"}.get(word, word) for word in argv]
    arguments = _split(argv, schema.settings(root) | schema.settings(Options))
    if ["--multirun"] not in arguments or any(word in _HELP for word in argv):
        return []
    variants = [_swept(words) for words in arguments if words != ["--multirun"]]
    if not 0 < math.prod(map(len, variants)) <= MAX_SWEEP:
        raise ConfigError(f"--multirun: a sweep must have from 1 to {MAX_SWEEP} runs.")
    return [list(itertools.chain(*chosen)) for chosen in itertools.product(*variants)]


def _swept(words: list[str]) -> list[list[str]]:
    """Return the arguments that one argument of a sweep stands for."""
    if len(words) == 2:
        return [[words[0], text] for text in sweep(words[1])]
    key, equals, texts = words[0].partition("=")
    if equals:
        return [[f"{key}={text}"] for text in sweep(texts)]
    return [words]


def _split(argv: Sequence[str], known: dict[str, Setting]) -> list[list[str]]:
    """Group the words of a command line into arguments."""
    arguments = []
    remaining = list(argv)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith("--") or word in _HELP:
            arguments.append([word])
            continue
        words = word.split("=", 1)
        flag = words[0]
        setting = known.get(_flag_key(flag))
        if setting and len(words) == 1 and not setting.accepts(bool):
            if not remaining or remaining[0].startswith("--"):
                raise ConfigError(f"{flag} needs a value: {schema.describe(setting.kind)}.")
            words.append(remaining.pop(0))
        takes_many = setting is not None and setting.accepts(tuple)
        while remaining and (takes_many or len(words) == 1) and _is_value(remaining[0]):
            words.append(remaining.pop(0))
        arguments.append(words)
    return arguments


def _flag_key(word: str) -> str:
    """Return the key that a flag sets, or "" if the word is not a flag."""
    if not word.startswith("--"):
        return ""
    return word.removeprefix("--").replace("-", "_")


def _is_value(word: str) -> bool:
    # A path such as runs/step=5 is a value, although it has an override's form.
    is_override = OVERRIDE.fullmatch(word) and re.match(r"~|[^/]*=", word)
    return not (is_override or word.startswith("--") or word in _HELP)


def _parse_argument(
    words: list[str], known: dict[str, Setting], rename: Callable[[str], str]
) -> Override:
    """Parse an override, or a flag that tyro was not given. The loader reports unknown keys."""
    where = " ".join(words)
    flag_key = _flag_key(words[0])
    if flag_key:
        override, texts = Override("", flag_key, None, where), words[1:]
    elif not OVERRIDE.fullmatch(where):
        raise ConfigError(f"Cannot read the argument {secrets.shorten(where)!r}. Write key=value.")
    else:
        override, texts = Override.parse(where), where.split("=", 1)[1:]
        if not texts:  # as in ~key
            return override
    kind = None
    if setting := known.get(override.key) or known.get(rename(override.key)):
        kind = setting.kind
    return replace(override, value=_parse_words(texts, kind, is_flag=bool(flag_key)))


def _parse_with_tyro(words: list[str], defaults: Config) -> dict[str, Any]:
    """Return the value of every setting after these flags. This also answers --help."""
    if not words:
        return {}
    registry = ConstructorRegistry()
    registry.primitive_rule(_tyro_rule)
    unprefixed = tyro.conf.arg(name="")
    root = type(defaults)
    both: Any = tuple[Annotated[Options, unprefixed], Annotated[root, unprefixed]]  # type: ignore[valid-type]
    with warnings.catch_warnings(action="ignore"):  # tyro objects to an interpolation as a default
        _, config = tyro.cli(
            both,
            args=words,
            default=(Options(), defaults),
            description=inspect.getdoc(root),
            registry=registry,
            config=(tyro.conf.FlagConversionOff, tyro.conf.AvoidSubcommands),
        )
    return schema.values(config)


def _tyro_rule(field: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    """Have tyro parse a flag's value as an override's is parsed."""
    if not schema.is_parsed_here(field.type):
        return None

    def read(words: list[str]) -> Any:
        value = _parse_words(words, field.type, is_flag=True)
        try:
            return schema.instance(value, field.type)
        except ValueError:  # an interpolation or verl's spelling, or else the loader will object
            return value

    def write(value: Any) -> list[str]:
        if isinstance(value, str):
            return [value]
        return [json.dumps(schema.to_tree(value))]

    return PrimitiveConstructorSpec(
        nargs="*",
        metavar=schema.describe(field.type),
        instance_from_str=read,
        is_instance=lambda _: True,  # a default may be an interpolation
        str_from_instance=write,
    )


def _parse_words(texts: list[str], kind: Any, is_flag: bool) -> Any:
    """Parse the words after a flag, or the text after an =, for a setting of this type."""
    if len(texts) > 1:
        return [_parse_word(text, is_flag) for text in texts]
    (text,) = texts or ["true"]
    value = _parse_word(text, is_flag)
    if not schema.accepts(kind, str):
        return value
    if isinstance(value, list) and schema.accepts(kind, tuple):
        return value
    if isinstance(value, str) or (isinstance(value, Bare) and value.text == text):
        return value
    return text  # brackets and outer spaces are part of a text setting's value


def _parse_word(text: str, is_flag: bool) -> Any:
    value = parse_value(text)
    if is_flag and isinstance(value, Bare) and "\\" in text:  # Hydra's escapes are for overrides
        return Bare(text, text)
    return value


def _override_value(value: Any) -> Any:
    """Return a Python value in the form that an override holds."""
    if isinstance(value, dict):
        return {schema.to_tree(key): _override_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_override_value, value))
    if value is None:  # None itself would delete the key
        return Bare(None, "null")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Bare):
        return value
    return schema.to_tree(value)
