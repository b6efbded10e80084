"""A tool call's arguments, as the types that the tool's JSON schema declares."""

import ast
import itertools
import json
from contextlib import suppress
from typing import Any

from picoverl.extensions.multi_turn.syntaxes import Text

_UNREADABLE = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError)


def typed(value: Any, schema: dict[str, Any]) -> Any:
    """Raises TypeError if it is of none of those types, and spells none."""
    choices = _choices(schema)
    if isinstance(value, str) and all(each.get("type") == "string" for each in choices):
        return str(value)
    takes_text = any(each.get("type", "string") == "string" for each in choices)
    candidates = [value]
    if isinstance(value, Text) or (isinstance(value, str) and not takes_text):
        candidates = [*(x for x in _spelt(value) if not isinstance(x, str)), str(value)]
    elif takes_text and not isinstance(value, str | None):
        candidates.append(json.dumps(value, ensure_ascii=False))
    for candidate, choice in itertools.product(candidates, choices):
        with suppress(TypeError, OverflowError):
            return _as(candidate, choice)
    if value is None:  # as in `count: int = None`
        return None
    raise TypeError(" or ".join(each["type"] for each in choices))


def _choices(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """A union's members. An integer is tried before a number, which would make a float of it."""
    choices = [each for member in schema.get("anyOf", ()) for each in _choices(member)]
    kinds = schema.get("type", [])
    choices += [schema | {"type": each} for each in ([kinds] if isinstance(kinds, str) else kinds)]
    nullable = [{"type": "null"}] if schema.get("nullable") else []
    return sorted(choices or [{}], key=lambda each: each.get("type") == "number") + nullable


def _spelt(text: str) -> list[Any]:
    """Templates write a value as JSON, or as Python prints it."""
    for read in (json.loads, ast.literal_eval, int):
        with suppress(*_UNREADABLE):
            return [read(text.strip())]
    return []


def _as(value: Any, schema: dict[str, Any]) -> Any:
    match schema.get("type"), value:
        case (None, _) | ("string", str()) | ("boolean", bool()) | ("null", None):
            return value
        case "integer", int() | float() if not isinstance(value, bool) and value % 1 == 0:
            return int(value)
        case "number", int() | float() if not isinstance(value, bool):
            return float(value)
        case "array", list() | tuple() if len(value) == len(schema.get("prefixItems", ())) > 0:
            return tuple(map(typed, value, schema["prefixItems"]))
        case "array", list() | tuple():
            return [typed(item, schema.get("items", {})) for item in value]
        case "object", dict():
            return {k: typed(x, schema.get("additionalProperties", {})) for k, x in value.items()}
    raise TypeError
