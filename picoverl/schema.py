"""Parses a config tree into nested frozen dataclasses, each value by its declared type."""

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import sys
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from picoverl.errors import ConfigError, did_you_mean
from picoverl.values import MISSING, Bare, plain

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {bool: "true|false", int: "INT", float: "FLOAT", str: "TEXT", NoneType: "null"}


@dataclass(frozen=True)
class Limit:
    """The range of a setting: `Annotated[int, Limit("at least 1", lambda n: n >= 1)]`."""

    words: str
    allows: Callable[[Any], bool]


@dataclass(frozen=True)
class Setting:
    key: str
    kind: Any  # the declared type
    default: Any
    owner: type

    @property
    def help(self) -> str:
        """The docstring under the field."""
        docstrings = _field_docstrings(self.owner.__module__)
        names = [(cls.__name__, self.key.rpartition(".")[2]) for cls in self.owner.__mro__]
        return next((docstrings[name] for name in names if name in docstrings), "")

    @property
    def is_open(self) -> bool:
        """Whether it holds keys of the user's choice."""
        return get_origin(self.kind) is dict

    def accepts(self, kind: type) -> bool:
        return any((get_origin(each) or each) is kind for each in _alternatives(self.kind))


def settings(section: Any, prefix: str = "") -> dict[str, Setting]:
    """Every setting under an instance of a config dataclass, by its dotted key."""
    found: dict[str, Setting] = {}
    for name, kind in _field_types(type(section)).items():
        value = getattr(section, name)
        if dataclasses.is_dataclass(kind):
            found |= settings(value, f"{prefix}{name}.")
        else:
            found[prefix + name] = Setting(prefix + name, kind, value, type(section))
    return found


def describe(kind: Any) -> str:
    """A declared type, as a user would read it."""
    names: list[str] = []
    for each in _alternatives(kind):
        if get_origin(each) is Literal:
            names += get_args(each)
        elif get_origin(each) is tuple:
            items = ["..." if item is ... else describe(item) for item in get_args(each)]
            names.append(f"[{','.join(items)}]")
        else:
            names.append(_NAMES.get(each, "{KEY:VALUE,...}"))
    return "|".join(names)


def parse(value: Any, kind: Any) -> Any:
    """The plain value that `value` means for this declared type. Raises ValueError if none."""
    alternatives = _alternatives(kind)
    is_null = plain(value) is None or value == Bare("None", "None")
    if is_null and NoneType in alternatives:
        return None
    if is_null and get_origin(kind) is tuple and ... in get_args(kind):
        return []
    for each in alternatives:
        try:
            return _parse_as(value, each, may_be_text=str in alternatives)
        except (ValueError, KeyError, OverflowError):
            continue
    shown = value.text if isinstance(value, Bare) else plain(value)
    words = [
        word for each in alternatives if get_origin(each) is Literal for word in get_args(each)
    ]
    raise ValueError(f"expected {describe(kind)}, not {shown!r}.{did_you_mean(str(shown), words)}")


def _parse_as(value: Any, kind: Any, may_be_text: bool) -> Any:
    if get_origin(kind) is dict and isinstance(value, dict):
        return plain(value)
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list) else [value]  # one path stands for a list of one
        kinds = get_args(kind)
        if ... in kinds:
            kinds = kinds[:1] * len(items)
        return [parse(item, each) for item, each in zip(items, kinds, strict=True)]
    if isinstance(value, dict | list) or value is None or value == Bare(None, ""):
        raise ValueError
    is_spelling = isinstance(value, Bare) and not isinstance(value.value, str)
    text = value.text if is_spelling else str(plain(value))
    if kind is str or (get_origin(kind) is Literal and text in get_args(kind)):
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind not in (int, float) or not math.isfinite(float(text)):
        raise ValueError
    if may_be_text and "_" in text:  # where both are allowed, 0.5_2 is not the number 0.52
        raise ValueError
    if kind is float:
        return float(text)
    if not float(text).is_integer():
        raise ValueError
    return int(text) if text.lstrip("+-").isdecimal() else int(float(text))


def is_pending(value: Any) -> bool:
    """Whether the value must be filled in or interpolated before its type can be judged."""
    if isinstance(value, list):
        return any(map(is_pending, value))
    return isinstance(plain(value), str) and (plain(value) == MISSING or "${" in plain(value))


def build(cls: type[T], tree: dict[str, Any]) -> T:
    """The dataclass for a complete tree of parsed values."""
    values = {}
    for name, kind in _field_types(cls).items():
        value = tree[name]
        if dataclasses.is_dataclass(kind):
            value = build(typing.cast(type, kind), value)
        values[name] = tuple(value) if isinstance(value, list) else value
    return cls(**values)


def to_tree(value: Any) -> Any:
    """The inverse of `build`."""
    if dataclasses.is_dataclass(value):
        return {f.name: to_tree(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return list(value) if isinstance(value, tuple) else value


def check_limits(config: Any) -> None:
    problems = [
        f"{key} is {setting.default!r}, but must be {limit.words}."
        for key, setting in settings(config).items()
        for limit in _limits(setting.kind)
        if setting.default is not None and not limit.allows(setting.default)
    ]
    if problems:
        raise ConfigError(*problems)


def _limits(kind: Any) -> Iterator[Limit]:
    for argument in get_args(kind):
        yield from [argument] if isinstance(argument, Limit) else _limits(argument)


def _alternatives(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [each for member in get_args(kind) for each in _alternatives(member)]
    return [kind]


def _field_types(cls: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(cls)}


@functools.cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    docstrings = {}
    for cls in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(cls, ast.ClassDef):
            for field, after in itertools.pairwise(cls.body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    text = " ".join(ast.literal_eval(after.value).split())
                    docstrings[cls.name, ast.unparse(field.target)] = text
    return docstrings
