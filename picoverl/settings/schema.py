"""Parse a tree of settings into nested dataclasses, reading each value by its declared type.

A tree holds plain values, as YAML can store them. `build` turns a tree into dataclasses, and
`to_tree` turns them back. In this package, `kind` always means a declared type.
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
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from picoverl.compose.values import MISSING, Bare, plain
from picoverl.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from config import Config

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SCALAR_NAMES = {bool: "true|false", int: "INT", float: "FLOAT", str: "TEXT", NoneType: "null"}
# Each type of list that may be declared, and the class that is made for it.
_LISTS = {tuple: tuple, list: list, set: set, frozenset: frozenset, abc.Sequence: tuple}
_MAPPINGS = (dict, abc.Mapping)
_type_hints = functools.cache(typing.get_type_hints)


@dataclass(frozen=True)
class Limit:
    """The range of a setting: `Annotated[int, Limit("at least 1", lambda n: n >= 1)]`."""

    words: str
    allows: Callable[[Any], bool]


@dataclass(frozen=True)
class Setting:
    """A field of a config dataclass that is not a section."""

    key: str
    kind: Any
    default: Any  # or its value, if `settings` was given an instance
    owner: type

    @property
    def help(self) -> str:
        """Return the docstring under the field, which may be in a base class."""
        docstrings = _field_docstrings(self.owner.__module__)
        name = self.key.rpartition(".")[2]
        for cls in self.owner.__mro__:
            if (cls.__name__, name) in docstrings:
                return docstrings[cls.__name__, name]
        return ""

    @property
    def choices(self) -> list[str]:
        """Return the words of any `Literal` in its type."""
        return _choices(self.kind)

    def accepts(self, container: type) -> bool:
        return accepts(self.kind, container)

    def allows(self, value: Any) -> bool:
        """Return whether the value can be parsed as this setting's type."""
        try:
            parse(value, self.kind)
        except ValueError:
            return False
        return True


class _Pending(str):
    """An interpolation that stands in for another type while tyro reads the flags.

    tyro widens a field's type to include its default's. This class lets `_alternatives` undo that.
    """


# Dataclasses


def settings(section: Any, prefix: str = "") -> dict[str, Setting]:
    """Return every setting under a config dataclass or an instance of one, by dotted key."""
    is_class = isinstance(section, type)
    cls = section if is_class else type(section)
    kinds = field_types(cls)
    found: dict[str, Setting] = {}
    for field in _setting_fields(cls):
        key, kind = prefix + field.name, kinds[field.name]
        value = _default(field) if is_class else getattr(section, field.name)
        if inner_class := _section_class(kind):
            if value == MISSING:  # the whole section is wired
                value = inner_class
            found |= settings(value, f"{key}.")
        else:
            found[key] = Setting(key, kind, value, cls)
    return found


def values(config: Any) -> dict[str, Any]:
    """Return the value of every setting, by dotted key."""
    return {key: setting.default for key, setting in settings(config).items()}


def replaced(section: Any, changes: dict[str, Any]) -> Any:
    """Return a copy of a config dataclass, with new values at these dotted keys."""
    for key, value in changes.items():
        name, _, inner_key = key.partition(".")
        if inner_key:
            value = replaced(getattr(section, name), {inner_key: value})
        section = dataclasses.replace(section, **{name: value})
    return section


def build(cls: type[T], tree: dict[str, Any]) -> T:
    """Return the dataclass for a complete tree of parsed values."""
    kinds = field_types(cls)
    return cls(**{name: build_field(kind, tree[name]) for name, kind in kinds.items()})


def build_field(kind: Any, value: Any) -> Any:
    if section_class := _section_class(kind):
        return build(section_class, value)
    try:
        return instance(value, kind)
    except ValueError:
        if not is_pending(value):
            raise
    return _Pending(value) if isinstance(value, str) else value


def to_tree(value: Any) -> Any:
    """Return a dataclass, or any setting's value, as plain values. This is `build`'s inverse."""
    if dataclasses.is_dataclass(value):
        fields = _setting_fields(value)
        return {field.name: to_tree(getattr(value, field.name)) for field in fields}
    if isinstance(value, dict):
        return {to_tree(key): to_tree(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(to_tree, value), key=str)
    if isinstance(value, tuple | list):
        return [to_tree(item) for item in value]
    if isinstance(value, _Pending):
        return str(value)
    if type(value) in _SCALAR_NAMES:
        return value
    return _tyro_spec(type(value)).str_from_instance(value)[0]


def limit_problems(config: Config) -> list[str]:
    """Return a message for each setting that is outside its declared range."""
    messages = []
    for key, setting in settings(config).items():
        for limit in annotations_of(setting.kind, Limit):
            if setting.default is not None and not limit.allows(setting.default):
                messages.append(f"{key} is {setting.default!r}, but must be {limit.words}.")
    return messages


def field_types(cls: type) -> dict[str, Any]:
    """Return the declared type of each field, with what `Annotated` adds to it."""
    hints = _type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in _setting_fields(cls)}


def _setting_fields(section: Any) -> list[dataclasses.Field[Any]]:
    """Return a dataclass's fields, less `Config.references`, which is about the settings."""
    return [field for field in dataclasses.fields(section) if field.metadata.get("setting", True)]


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        return MISSING
    return field.default


@functools.cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """Return the docstrings by class and field. Python drops them, so this reads the source."""
    docstrings = {}
    for cls in ast.parse(inspect.getsource(sys.modules[module])).body:
        if not isinstance(cls, ast.ClassDef):
            continue
        for field, following in itertools.pairwise(cls.body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                text = " ".join(ast.literal_eval(following.value).split())
                docstrings[cls.name, ast.unparse(field.target)] = text
    return docstrings


# Values


def parse(value: Any, kind: Any) -> Any:
    """Return the plain value that `value` means for this type, or raise `ValueError`."""
    return to_tree(instance(value, kind))


def instance(value: Any, kind: Any) -> Any:
    """Return `value` as an instance of this type, or raise `ValueError`."""
    alternatives = _alternatives(kind)
    if plain(value) is None or value == Bare("None", "None"):
        if NoneType in alternatives:
            return None
        if all(map(_is_list_of_any_length, alternatives)):
            value = []
    for alternative in alternatives:
        try:
            return _instance_of(value, alternative, may_be_text=str in alternatives)
        except (ValueError, KeyError, OverflowError):
            continue
    shown = plain(value)
    if isinstance(value, Bare):
        shown = value.text
    hint = did_you_mean(str(shown), _choices(kind))
    raise ValueError(f"expected {describe(kind)}, not {shown!r}.{hint}")


def is_pending(value: Any) -> bool:
    """Return whether the value must be filled in or interpolated before it can be parsed."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(is_pending, value))
    text = plain(value)
    return isinstance(text, str) and (text == MISSING or "${" in text)


def _instance_of(value: Any, kind: Any, may_be_text: bool) -> Any:
    """Parse a value as one alternative of a union."""
    if kind is Any:
        return plain(value)
    if _origin(kind) in _MAPPINGS:
        return _mapping(value, kind)
    if _origin(kind) in _LISTS:
        return _list(value, kind)
    if kind is NoneType or isinstance(value, dict | list) or value in (None, Bare(None, "")):
        raise ValueError

    text = str(plain(value))
    if isinstance(value, Bare) and not isinstance(value.value, str):
        text = value.text  # as it was typed: 0123, and not the number that it looks like
    if kind is str:
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind in (int, float):
        if may_be_text and "_" in text:  # where both are allowed, 0.5_2 is not the number 0.52
            raise ValueError
        return _number(text, kind)
    if _origin(kind) is Literal:
        choices = {str(choice): choice for choice in get_args(kind)}
        if text not in choices:
            text = str(plain(value))
        return choices[text]
    return _tyro_spec(kind).instance_from_str([text])


def _mapping(value: Any, kind: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ValueError
    key_kind, item_kind = get_args(kind) or (Any, Any)
    if key_kind is str:  # a key that YAML reads as a number stays one
        key_kind = Any
    return {instance(key, key_kind): instance(item, item_kind) for key, item in value.items()}


def _list(value: Any, kind: Any) -> Any:
    if not isinstance(value, list):  # one path stands for a list of one
        value = [value]
    kinds = _item_kinds(kind)
    if ... in kinds:
        kinds = kinds[:1] * len(value)
    items = itertools.starmap(instance, zip(value, kinds, strict=True))
    return _LISTS[_origin(kind)](items)


def _number(text: str, kind: type) -> int | float:
    number = float(text)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    if kind is float:
        return number
    if text.lstrip("+-").isdecimal():  # a float would round a long seed
        return int(text)
    return int(number)


def _tyro_spec(kind: Any) -> PrimitiveConstructorSpec[Any]:
    """Return tyro's reader and writer for another one-word type: a Path, an Enum or a date."""
    spec = ConstructorRegistry.get_primitive_spec(PrimitiveTypeInfo.make(kind, set()))
    if not isinstance(spec, PrimitiveConstructorSpec) or spec.nargs != 1:
        raise ConfigError(f"A setting cannot have the type {kind}. Choose a simpler one.")
    return spec


# Declared types


def accepts(kind: Any, cls: type) -> bool:
    """Return whether a type takes values of this class. `tuple` stands for any type of list."""
    origins = set(map(_origin, _alternatives(kind)))
    if cls is tuple:
        return not origins.isdisjoint(_LISTS)
    if cls is dict:
        return not origins.isdisjoint(_MAPPINGS)
    return cls in origins


def is_parsed_here(kind: Any) -> bool:
    """Return whether this module reads the type itself, and does not leave it to tyro."""
    origins = set(map(_origin, _alternatives(kind)))
    return not origins.isdisjoint([*_SCALAR_NAMES, *_LISTS, *_MAPPINGS, Literal, Any])


def describe(kind: Any) -> str:
    """Return a type as --help shows it, such as `INT|null`."""
    if kind is ...:
        return "..."
    names: list[str] = []
    for alternative in _alternatives(kind):
        origin = _origin(alternative)
        if origin is Literal:
            names += _choices(alternative)
        elif origin in _LISTS:
            items = ",".join(map(describe, _item_kinds(alternative)))
            names.append(f"[{items}]")
        elif origin in _MAPPINGS:
            names.append("{KEY:VALUE,...}")
        elif origin is Any:
            names.append("ANY")
        elif origin in _SCALAR_NAMES:
            names.append(_SCALAR_NAMES[origin])
        else:
            names.append(_tyro_spec(alternative).metavar.strip("{}").replace(",", "|"))
    return "|".join(names)


def annotations_of(kind: Any, cls: type[T]) -> Iterator[T]:
    """Yield the instances of `cls` that `Annotated` attaches anywhere inside a type."""
    for argument in get_args(kind):
        if isinstance(argument, cls):
            yield argument
        else:
            yield from annotations_of(argument, cls)


def _section_class(kind: Any) -> type | None:
    """Return the dataclass that a field declares, if the field is a section."""
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if dataclasses.is_dataclass(kind):
        return typing.cast(type, kind)
    return None


def _alternatives(kind: Any) -> list[Any]:
    """Return the members of a union, without their annotations."""
    if kind is _Pending:
        return []
    if get_origin(kind) is Annotated:
        return _alternatives(get_args(kind)[0])
    if get_origin(kind) not in (Union, UnionType):
        return [kind]
    members = []
    for member in get_args(kind):
        members += _alternatives(member)
    return members


def _origin(kind: Any) -> Any:
    return get_origin(kind) or kind


def _item_kinds(kind: Any) -> tuple[Any, ...]:
    """Return the item types of any list as a tuple declares them: `(int, ...)` for `list[int]`."""
    kinds = get_args(kind)
    if not kinds:
        return (Any, ...)
    if _origin(kind) is tuple:
        return kinds
    return (kinds[0], ...)


def _is_list_of_any_length(kind: Any) -> bool:
    return _origin(kind) in _LISTS and ... in _item_kinds(kind)


def _choices(kind: Any) -> list[str]:
    if _origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    words = []
    for inner in get_args(kind):
        words += _choices(inner)
    return words
