"""The ways in which models write a tool call, and which of them a chat template uses.

transformers' response parser is not used: it ends a call at the first closing tag, even inside an
argument, and one malformed call loses the whole message.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from picoverl.prompts import responses

MOST_MALFORMED = 16  # each may cost a search to the message's end, and a model may loop
_JSON = json.JSONDecoder()
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError)


class Text(str):
    """An argument in a syntax without quotes. Only its declared type says what it is."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Syntax(NamedTuple):
    start: str  # a pattern
    # From the end of `start`, to a call and its end. None is something else that starts alike.
    read: Callable[[str, int], tuple[ToolCall | None, int]]
    form: str  # as the model is told it
    sign: str  # a pattern that finds a template's own description of it


def _expect(pattern: str, text: str, position: int) -> re.Match[str]:
    if match := re.compile(rf"\s*{pattern}", re.DOTALL).match(text, position):
        return match
    raise ValueError(pattern)


def _from_json(name: Any, arguments: Any) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return ToolCall(name, arguments)


def _hermes(text: str, position: int) -> tuple[ToolCall, int]:
    call, end = _JSON.raw_decode(text, _expect("", text, position).end())
    name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
    return _from_json(name, arguments), _expect("</tool_call>", text, end).end()


def _bare_json(text: str, position: int) -> tuple[ToolCall | None, int]:
    try:
        call, end = _JSON.raw_decode(text, position - 1)
    except _MALFORMED:
        if re.compile(r'[^{]*"(parameters|arguments)"').match(text, position):
            raise
        return None, position
    if "name" not in call or not call.keys() & {"parameters", "arguments"}:
        return None, end  # an answer in JSON
    return _from_json(call["name"], call.get("parameters", call.get("arguments"))), end


def _harmony(text: str, position: int) -> tuple[ToolCall, int]:
    header = _expect(r"([\w-]+)[^{]*?<\|message\|>\s*", text, position)
    arguments, end = _JSON.raw_decode(text, header.end())
    return _from_json(header[1], arguments), end


def _tags(name: str, key: str, value: str, end: str) -> Callable[[str, int], tuple[ToolCall, int]]:
    """The arguments are patterns. A value ends only where a key or the call's end follows."""
    argument = rf"{key}{value}(?=\s*(?:{key}|{end}))"

    def read(text: str, position: int) -> tuple[ToolCall, int]:
        match = _expect(name, text, position)
        call = ToolCall(match[1], {})
        while not (ending := re.compile(rf"\s*{end}").match(text, match.end())):
            match = _expect(argument, text, match.end())
            call.arguments[match[1].strip()] = Text(match[2])
        return call, ending.end()

    return read


SYNTAXES = {
    "qwen3_coder": Syntax(
        "<tool_call>",
        _tags(
            r"<function=([^>\n]+)>",
            r"<parameter=([^>\n]+)>",
            r"\n?(.*?)\n?</parameter>",
            r"</function>\s*</tool_call>",
        ),
        "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
        r"<tool_call>\s*<function=",
    ),
    "glm": Syntax(
        "<tool_call>",
        _tags(
            r"([\w.-]+)",
            r"<arg_key>([^<]*)</arg_key>",
            r"\s*<arg_value>(.*?)</arg_value>",
            "</tool_call>",
        ),
        "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        "<arg_key>",
    ),
    "hermes": Syntax(
        "<tool_call>",
        _hermes,
        '<tool_call>{"name": ..., "arguments": {...}}</tool_call>',
        "<tool_call>",
    ),
    "gpt-oss": Syntax(
        r"to=functions\.",
        _harmony,
        "<|channel|>commentary to=functions.NAME<|message|>{...}",
        "namespace functions",
    ),
    "llama3_json": Syntax(
        r'\{(?=\s*"(?:name|type|parameters)")',
        _bare_json,
        '{"name": ..., "parameters": {...}}',
        r'\{"name": [^"][^{]*"parameters":',
    ),
}


def calls_in(message: str, syntax: Syntax, awaited: str = "") -> list[ToolCall | None]:
    """Those outside reasoning blocks, with None for a malformed one.

    `awaited` is the closer of a block that is open at the start. The message is read from the
    left, so that a call in a block is no call, and a block's marks in an argument are no marks.
    """
    calls: list[ToolCall | None] = []
    events = re.compile(f"(?P<call>{syntax.start})|{responses.MARK.pattern}")
    position = responses.after(message, 0, awaited)
    while (event := events.search(message, position)) and calls.count(None) < MOST_MALFORMED:
        if not event["call"]:
            calls = calls if event[0] in responses.CLOSERS else []
            position = responses.after(message, event.end(), responses.CLOSERS.get(event[0], ""))
            continue
        try:
            call, position = syntax.read(message, event.end())
            calls += [call] if call else []
        except _MALFORMED:
            calls.append(None)
            position = event.end()
    return calls


def writing(example: ToolCall, written: str) -> str | None:
    """The name of the syntax in which `written` is this call."""
    return next((name for name, x in SYNTAXES.items() if example in calls_in(written, x)), None)


def described_in(prompt: str) -> str | None:
    return next((name for name, each in SYNTAXES.items() if re.search(each.sign, prompt)), None)
