"""Turns a command line into overrides, so that `--a.b v` and `a.b=v` are the same thing."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from picoverl import schema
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


class _Words(list[str]):
    """What followed a flag. It stays text until the files are merged."""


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
            override = replace(override, value=_value(texts, known.get(override.key)))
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


def _run_tyro(flags: list[str], defaults: Any, description: str) -> dict[str, _Words]:
    """Let tyro match the flags to the dataclasses' fields, or print --help."""
    registry = ConstructorRegistry()

    @registry.primitive_rule
    def keep_as_text(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
        if hasattr(info.type, "__dataclass_fields__") or info.type is root:
            return None
        return PrimitiveConstructorSpec(
            nargs="*",
            metavar=schema.describe(info.type),
            instance_from_str=_Words,
            is_instance=lambda _: True,
            str_from_instance=lambda value: [str(schema.to_tree(value))],
        )

    unprefixed = tyro.conf.arg(name="")
    root: Any = tuple[Annotated[Options, unprefixed], Annotated[type(defaults), unprefixed]]  # type: ignore[misc,valid-type]
    # tyro would warn of each wired default, such as "${model.path}", that is not of its type.
    with warnings.catch_warnings(action="ignore"):
        parsed = tyro.cli(
            root,
            args=flags,
            default=(Options(), defaults),
            description=description,
            registry=registry,
            config=(tyro.conf.FlagConversionOff,),
        )
    found = schema.settings(parsed[0]) | schema.settings(parsed[1])
    return {key: each.default for key, each in found.items() if isinstance(each.default, _Words)}
