"""Parses a config tree into nested frozen dataclasses, each value by its declared type.

A tree holds plain values, as YAML can store them. `build` makes the declared types of them.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import sys
import typing
from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from picoverl.compose.values import MISSING, Bare, plain
from picoverl.errors import ConfigError, did_you_mean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {bool: "true|false", int: "INT", float: "FLOAT", str: "TEXT", NoneType: "null"}
_LISTS = {tuple: tuple, list: list, set: set, frozenset: frozenset, abc.Sequence: tuple}
_MAPPINGS = (dict, abc.Mapping)


@dataclass(frozen=True)
class Limit:
    """The range of a setting: `Annotated[int, Limit("at least 1", lambda n: n >= 1)]`."""

    words: str
    allows: Callable[[Any], bool]


class _Pending(str):
    """An interpolation where another type is declared. tyro adds this class to the field's type."""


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
        return self.accepts(dict)

    @property
    def choices(self) -> list[str]:
        """The words that its type spells out."""
        return _choices(self.kind)

    def accepts(self, kind: type) -> bool:
        return accepts(self.kind, kind)

    def allows(self, value: Any) -> bool:
        try:
            parse(value, self.kind)
        except ValueError:
            return False
        return True


def accepts(declared: Any, kind: type) -> bool:
    """Whether a declared type takes this kind of value. `tuple` stands for any kind of list."""
    kinds = _LISTS if kind is tuple else _MAPPINGS if kind is dict else (kind,)
    return any(_origin(each) in kinds for each in _alternatives(declared))


def is_own(declared: Any) -> bool:
    """Whether this file reads the type itself. See `_from_tyro` for the others."""
    own = (*_NAMES, *_LISTS, *_MAPPINGS, Literal, Any)
    return any(_origin(each) in own for each in _alternatives(declared))


def settings(section: Any, prefix: str = "") -> dict[str, Setting]:
    """Every setting under a config dataclass, by its dotted key.

    An instance gives its values. The class gives the defaults as they stand on its fields.
    """
    found: dict[str, Setting] = {}
    cls = section if isinstance(section, type) else type(section)
    for field in dataclasses.fields(cls):
        key, kind = prefix + field.name, _field_types(cls)[field.name]
        value = _default(field) if section is cls else getattr(section, field.name)
        if dataclasses.is_dataclass(kind):
            found |= settings(kind if value == MISSING else value, f"{key}.")
        else:
            found[key] = Setting(key, kind, value, cls)
    return found


def values(config: Any) -> dict[str, Any]:
    return {key: each.default for key, each in settings(config).items()}


def replaced(section: Any, changes: dict[str, Any]) -> Any:
    """A copy of a config dataclass, with new values at these dotted keys."""
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        value = replaced(getattr(section, name), {rest: value}) if rest else value
        section = dataclasses.replace(section, **{name: value})
    return section


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return MISSING if field.default is dataclasses.MISSING else field.default


def describe(kind: Any) -> str:
    """A declared type, as a user would read it."""
    names: list[str] = []
    for each in _alternatives(kind):
        if _origin(each) is Literal:
            names += _choices(each)
        elif _origin(each) in _LISTS:
            items = ["..." if item is ... else describe(item) for item in _item_kinds(each)]
            names.append(f"[{','.join(items)}]")
        elif _origin(each) in _MAPPINGS:
            names.append("{KEY:VALUE,...}")
        elif each in _NAMES or each is Any:
            names.append(_NAMES.get(each, "ANY"))
        else:
            names.append(_from_tyro(each).metavar.strip("{}").replace(",", "|"))
    return "|".join(names)


def parse(value: Any, kind: Any) -> Any:
    """The plain value that `value` means for this declared type. Raises ValueError if none."""
    return to_tree(instance(value, kind))


def instance(value: Any, kind: Any) -> Any:
    """The same as an instance of that type."""
    alternatives = _alternatives(kind)
    is_null = plain(value) is None or value == Bare("None", "None")
    if is_null and NoneType in alternatives:
        return None
    if is_null and _origin(kind) in _LISTS and ... in _item_kinds(kind):
        value = []
    for each in alternatives:
        try:
            return _instance_of(value, each, may_be_text=str in alternatives)
        except (ValueError, KeyError, OverflowError):
            continue
    shown = value.text if isinstance(value, Bare) else plain(value)
    hint = did_you_mean(str(shown), _choices(kind))
    raise ValueError(f"expected {describe(kind)}, not {shown!r}.{hint}")


def _instance_of(value: Any, kind: Any, may_be_text: bool) -> Any:
    if kind is Any:
        return plain(value)
    if _origin(kind) in _MAPPINGS and isinstance(value, dict):
        key_kind, item_kind = get_args(kind) or (Any, Any)
        key_kind = Any if key_kind is str else key_kind  # YAML's own number keys stay numbers
        return {instance(key, key_kind): instance(x, item_kind) for key, x in value.items()}
    if _origin(kind) in _LISTS:
        items = value if isinstance(value, list) else [value]  # one path stands for a list of one
        kinds = _item_kinds(kind)
        if ... in kinds:
            kinds = kinds[:1] * len(items)
        pairs = zip(items, kinds, strict=True)
        return _LISTS[_origin(kind)](instance(item, each) for item, each in pairs)
    is_scalar = not (isinstance(value, dict | list) or value is None or value == Bare(None, ""))
    if not is_scalar or kind is NoneType or _origin(kind) in _MAPPINGS:
        raise ValueError
    is_spelling = isinstance(value, Bare) and not isinstance(value.value, str)
    text = value.text if is_spelling else str(plain(value))
    if kind is str:
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind in (int, float):
        if may_be_text and "_" in text:  # where both are allowed, 0.5_2 is not the number 0.52
            raise ValueError
        return _number(text, kind)
    if _origin(kind) is Literal:
        spellings = {str(each): each for each in get_args(kind)}
        return spellings[text if text in spellings else str(plain(value))]
    return _from_tyro(kind).instance_from_str([text])


def _number(text: str, kind: type) -> int | float:
    number = float(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    if kind is float:
        return number
    return int(text) if text.lstrip("+-").isdecimal() else int(number)


def _from_tyro(kind: Any) -> PrimitiveConstructorSpec[Any]:
    """How to read and write any other type that is one word: a Path, an Enum or a date, say."""
    spec = ConstructorRegistry.get_primitive_spec(PrimitiveTypeInfo.make(kind, set()))
    if not isinstance(spec, PrimitiveConstructorSpec) or spec.nargs != 1:
        raise ConfigError(f"A setting cannot have the type {kind}. Choose a simpler one.")
    return spec


def is_pending(value: Any) -> bool:
    """Whether the value must be filled in or interpolated before its type can be judged."""
    if isinstance(value, list | dict):
        return any(map(is_pending, value.values() if isinstance(value, dict) else value))
    return isinstance(plain(value), str) and (plain(value) == MISSING or "${" in plain(value))


def build(cls: type[T], tree: dict[str, Any]) -> T:
    """The dataclass for a complete tree of parsed values."""
    kinds = _field_types(typing.cast(type, cls))
    return cls(**{name: build_field(kind, tree[name]) for name, kind in kinds.items()})


def build_field(kind: Any, value: Any) -> Any:
    if dataclasses.is_dataclass(kind):
        return build(typing.cast(type, kind), value)
    try:
        return instance(value, kind)
    except ValueError:
        if is_pending(value):  # as a wired default is, while the flags are read
            return _Pending(value) if isinstance(value, str) else value
        raise


def to_tree(value: Any) -> Any:
    """The inverse of `build`."""
    if dataclasses.is_dataclass(value):
        return {f.name: to_tree(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {to_tree(key): to_tree(each) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(to_tree, value), key=str)
    if isinstance(value, tuple | list):
        return [to_tree(each) for each in value]
    if isinstance(value, _Pending):
        return str(value)
    if type(value) in _NAMES:
        return value
    return _from_tyro(type(value)).str_from_instance(value)[0]


def limit_problems(config: Config) -> list[str]:
    """Return a message for each setting that is outside its declared range."""
    return [
        f"{key} is {setting.default!r}, but must be {limit.words}."
        for key, setting in settings(config).items()
        for limit in _limits(setting.kind)
        if setting.default is not None and not limit.allows(setting.default)
    ]


def _limits(kind: Any) -> Iterator[Limit]:
    for argument in get_args(kind):
        yield from [argument] if isinstance(argument, Limit) else _limits(argument)


def _alternatives(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [each for member in get_args(kind) for each in _alternatives(member)]
    return [] if kind is _Pending else [kind]


def _origin(kind: Any) -> Any:
    return get_origin(kind) or kind


def _item_kinds(kind: Any) -> tuple[Any, ...]:
    """Of any kind of list, as a tuple type would declare them."""
    kinds = get_args(kind)
    return kinds if kinds and _origin(kind) is tuple else (kinds[0] if kinds else Any, ...)


def _choices(kind: Any) -> list[str]:
    if _origin(kind) is Literal:
        return [str(each) for each in get_args(kind)]
    return [word for inner in get_args(kind) for word in _choices(inner)]


@functools.cache
def _field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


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
