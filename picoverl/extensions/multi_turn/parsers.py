"""Reads the text after the start of a tool call: JSON, tags, or Gemma's or Python's values.

No library's parsers are used. transformers' `parse_response` needs a response template that few
models publish, ends a call at the first closing tag even inside an argument, and loses the whole
message to one malformed call. vLLM's would make it a dependency of the built-in engine.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

ERRORS = (ValueError, KeyError, TypeError, RecursionError)  # what a malformed call raises
NAME = r"[\w.-]+"  # of a tool
_JSON = json.JSONDecoder()


class Unquoted(str):
    """An argument in a syntax without quotes. Only its declared type tells 7 from "7"."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""  # if the model has written one, which the reply then repeats


# A parser gets a message and the position after the start of a call. It returns the calls there,
# which are none for text that only starts like one, and the position after them.
Parser = Callable[[str, int], tuple[list[ToolCall], int]]


def _peek(pattern: str, text: str, position: int) -> re.Match[str] | None:
    """Match a pattern at this position, after any white space."""
    return re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(text, position)


def _expect(pattern: str, text: str, position: int) -> re.Match[str]:
    match = _peek(pattern, text, position)
    if not match:
        raise ValueError(pattern)
    return match


# JSON


def _read_json(text: str, position: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, _expect("", text, position).end())


def _call(name: Any, arguments: Any, call_id: Any = None) -> ToolCall:
    if isinstance(arguments, str):  # OpenAI's format encodes them twice
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return ToolCall(name, arguments, str(call_id or ""))


def _call_in_object(call: Any) -> ToolCall:
    name = call["name"]
    return _call(name, call.get("arguments", call.get("parameters", {})), call.get("id"))


def hermes(text: str, position: int) -> tuple[list[ToolCall], int]:
    call, end = _read_json(text, position)
    return [_call_in_object(call)], _expect("</tool_call>", text, end).end()


def json_list(text: str, position: int) -> tuple[list[ToolCall], int]:
    calls, end = _read_json(text, position)
    return list(map(_call_in_object, calls)), end


def bare_json(text: str, position: int) -> tuple[list[ToolCall], int]:
    try:
        call, end = _read_json(text, position - 1)  # from the opening brace
    except ERRORS:
        looks_like_call = re.compile(r'[^{]*"(parameters|arguments)"').match(text, position)
        if looks_like_call:
            raise
        return [], position
    if "name" not in call or not call.keys() & {"parameters", "arguments"}:
        return [], end  # the model has answered in JSON
    return [_call_in_object(call)], end


def json_after(header: str, end: str = "") -> Parser:
    """Return a parser for arguments in JSON. `header` has the group "name", and may have "id"."""

    def parse(text: str, position: int) -> tuple[list[ToolCall], int]:
        match = _expect(header, text, position)
        arguments, position = _read_json(text, match.end())
        if end:
            position = _expect(end, text, position).end()
        return [_call(match["name"], arguments, match.groupdict().get("id"))], position

    return parse


# Tags


def tags(name: str, key: str, value: str, end: str) -> Parser:
    """Return the parser of an XML-like syntax, given a pattern for each part of a call.

    `value` has the group "value", and may have "is_text", which matches if that is a string.
    """
    # A value may contain its own closing tag, so it ends only before a key or the call's end.
    argument = rf"{key}{value}(?=\s*(?:{key}|{end}))"

    def parse(text: str, position: int) -> tuple[list[ToolCall], int]:
        match = _expect(name, text, position)
        call = ToolCall(match[1], {})
        while not (ending := _peek(end, text, match.end())):
            match = _expect(argument, text, match.end())
            kind = str if match.groupdict().get("is_text") else Unquoted
            call.arguments[match[1].strip()] = kind(match["value"])
        return [call], ending.end()

    return parse


# Values as Gemma and Python write them

_GEMMA_STRING = r'<\|"\|>(.*?)<\|"\|>(?=\s*[,:\]}])'  # it has no escapes
_PYTHON_STRING = r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)\""""
_ESCAPE = re.compile(r"""\\(?:[\\'"bfnrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})""")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"[": r"\]", "(": r"\)"}


def gemma(text: str, position: int) -> tuple[list[ToolCall], int]:
    header = _expect(rf"call:({NAME})\s*\{{", text, position)
    pairs, end = _read_items(text, header.end(), _read_pair, r"\}")
    return [ToolCall(header[1], dict(pairs))], _expect(r"<tool_call\|>", text, end).end()


def python_calls(opener: str, end: str) -> Parser:
    """Return a parser for calls such as add(a=1, b=2). They are read, and never evaluated."""

    def read_call(text: str, position: int) -> tuple[ToolCall, int]:
        header = _expect(rf"({NAME})\(", text, position)
        pairs, position = _read_items(text, header.end(), _read_pair, r"\)")
        return ToolCall(header[1], dict(pairs)), position

    def parse(text: str, position: int) -> tuple[list[ToolCall], int]:
        return _read_items(text, _expect(opener, text, position).end(), read_call, end)

    return parse


def _read_items(
    text: str, position: int, read_item: Callable[[str, int], tuple[Any, int]], end: str
) -> tuple[list[Any], int]:
    """Read items up to the pattern `end`. Commas or line breaks stand between them."""
    items = []
    while not (ending := _peek(end, text, position)):
        item, position = read_item(text, position)
        items.append(item)
        position = _expect(rf",|\n|(?={end})", text, position).end()
    return items, ending.end()


def _read_pair(text: str, position: int) -> tuple[tuple[Any, Any], int]:
    if bare_key := _peek(r"""([^\s<'":=,{}()][^:=,{}()]*)""", text, position):
        key, position = bare_key[1].rstrip(), bare_key.end()
    else:
        key, position = _read_value(text, position)
    value, position = _read_value(text, _expect("[:=]", text, position).end())
    return (key, value), position


def _read_value(text: str, position: int) -> tuple[Any, int]:
    if string := _peek(_GEMMA_STRING, text, position):
        return string[1], string.end()
    if string := _peek(_PYTHON_STRING, text, position):
        escaped = string[1] or string[2] or ""
        unescaped = _ESCAPE.sub(lambda code: code[0].encode().decode("unicode_escape"), escaped)
        return unescaped, string.end()

    token = _expect(r"([\[({]|[\w.+-]+)", text, position)
    if token[1] in _BRACKETS:
        return _read_items(text, token.end(), _read_value, _BRACKETS[token[1]])
    if token[1] == "{":
        pairs, end = _read_items(text, token.end(), _read_pair, r"\}")
        return dict(pairs), end
    return json.loads(_CONSTANTS.get(token[1], token[1])), token.end()
