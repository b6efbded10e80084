"""Parses tool calls, in the syntax of each model family.

transformers' response parser is not used: it ends a call at the first closing tag, even inside an
argument, and one malformed call loses the whole message.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from picoverl.prompts import responses

MAX_MALFORMED = 16  # each may cost a search to the end of the message, and a model may loop
_JSON = json.JSONDecoder()
_PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError)


class Unquoted(str):
    """An argument in a syntax without quotes. Only its declared type tells 7 from "7"."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


# A parser gets a message and the position after the start of a call. It returns the call and the
# position after it, or None for text that only starts like a call. It raises for a malformed call.
Parser = Callable[[str, int], tuple[ToolCall | None, int]]


class Syntax(NamedTuple):
    start: str  # a pattern for the start of a call
    parse: Parser
    form: str  # how the syntax is shown to the model
    description: str  # a pattern that finds a chat template's own description of the syntax


def _expect(pattern: str, text: str, position: int) -> re.Match[str]:
    """Match a pattern at this position, after any white space, or raise."""
    match = re.compile(rf"\s*{pattern}", re.DOTALL).match(text, position)
    if not match:
        raise ValueError(pattern)
    return match


def _call_from_json(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # OpenAI's format encodes them twice
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return ToolCall(name, arguments)


def _parse_hermes(text: str, position: int) -> tuple[ToolCall, int]:
    call, end = _JSON.raw_decode(text, _expect("", text, position).end())
    name = call["name"]
    arguments = call.get("arguments", call.get("parameters", {}))
    return _call_from_json(name, arguments), _expect("</tool_call>", text, end).end()


def _parse_bare_json(text: str, position: int) -> tuple[ToolCall | None, int]:
    try:
        call, end = _JSON.raw_decode(text, position - 1)  # from the opening brace
    except _PARSE_ERRORS:
        looks_like_call = re.compile(r'[^{]*"(parameters|arguments)"').match(text, position)
        if looks_like_call:
            raise
        return None, position
    if "name" not in call or not call.keys() & {"parameters", "arguments"}:
        return None, end  # the model has answered in JSON
    return _call_from_json(call["name"], call.get("parameters", call.get("arguments"))), end


def _parse_harmony(text: str, position: int) -> tuple[ToolCall, int]:
    header = _expect(r"([\w-]+)[^{]*?<\|message\|>\s*", text, position)
    arguments, end = _JSON.raw_decode(text, header.end())
    return _call_from_json(header[1], arguments), end


def _tag_parser(name: str, key: str, value: str, end: str) -> Parser:
    """Return the parser of an XML-like syntax, given a pattern for each part of a call."""
    # A value may contain its own closing tag, so it ends only before a key or the call's end.
    argument = rf"{key}{value}(?=\s*(?:{key}|{end}))"
    call_end = re.compile(rf"\s*{end}")

    def parse(text: str, position: int) -> tuple[ToolCall, int]:
        match = _expect(name, text, position)
        call = ToolCall(match[1], {})
        while not (ending := call_end.match(text, match.end())):
            match = _expect(argument, text, match.end())
            call.arguments[match[1].strip()] = Unquoted(match[2])
        return call, ending.end()

    return parse


# The first that fits a template is chosen, so those that extend hermes's tags come before it.
SYNTAXES = {
    "qwen3_coder": Syntax(
        start="<tool_call>",
        parse=_tag_parser(
            name=r"<function=([^>\n]+)>",
            key=r"<parameter=([^>\n]+)>",
            value=r"\n?(.*?)\n?</parameter>",
            end=r"</function>\s*</tool_call>",
        ),
        form="<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
        description=r"<tool_call>\s*<function=",
    ),
    "glm": Syntax(
        start="<tool_call>",
        parse=_tag_parser(
            name=r"([\w.-]+)",
            key=r"<arg_key>([^<]*)</arg_key>",
            value=r"\s*<arg_value>(.*?)</arg_value>",
            end="</tool_call>",
        ),
        form="<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        description="<arg_key>",
    ),
    "hermes": Syntax(
        start="<tool_call>",
        parse=_parse_hermes,
        form='<tool_call>{"name": ..., "arguments": {...}}</tool_call>',
        description="<tool_call>",
    ),
    "gpt-oss": Syntax(
        start=r"to=functions\.",
        parse=_parse_harmony,
        form="<|channel|>commentary to=functions.NAME<|message|>{...}",
        description="namespace functions",
    ),
    "llama3_json": Syntax(
        start=r'\{(?=\s*"(?:name|type|parameters)")',
        parse=_parse_bare_json,
        form='{"name": ..., "parameters": {...}}',
        description=r'\{"name": [^"][^{]*"parameters":',
    ),
}


def calls_in(message: str, syntax: Syntax, awaited: str = "") -> list[ToolCall | None]:
    """Return the calls outside a message's reasoning blocks, with None for each malformed one.

    If the message starts inside a block, `awaited` is that block's closer. One pass from the left
    finds both calls and blocks, so that a "<think>" inside an argument opens no block.
    """
    calls: list[ToolCall | None] = []
    call_or_marker = re.compile(f"(?P<call>{syntax.start})|{responses.MARK.pattern}")
    position = responses.after(message, 0, awaited)
    while calls.count(None) < MAX_MALFORMED and (match := call_or_marker.search(message, position)):
        position = match.end()
        if match["call"]:
            try:
                call, position = syntax.parse(message, position)
            except _PARSE_ERRORS:
                calls.append(None)
                continue
            if call:
                calls.append(call)
        elif match[0] in responses.CLOSERS:  # an opener, so skip its block
            position = responses.after(message, position, responses.CLOSERS[match[0]])
        else:  # a closer without an opener, so everything before it was reasoning
            calls.clear()
    return calls


def calls_in_any(
    message: str, syntaxes: Sequence[Syntax], tool_names: Collection[str], awaited: str = ""
) -> list[ToolCall | None]:
    """Return the calls in the first syntax or, failing that, in another that calls a known tool."""
    first, *others = syntaxes
    calls = calls_in(message, first, awaited)
    if any(calls):
        return calls
    for syntax in others:
        if calls and syntax.start != first.start:
            continue  # it could only find a part of a malformed call
        other_calls = calls_in(message, syntax, awaited)
        if any(call and call.name in tool_names for call in other_calls):
            return other_calls
    return calls


def syntax_of(text: str, call: ToolCall) -> str | None:
    """Return the name of the syntax in which `text` holds this call, if there is one."""
    for name, syntax in SYNTAXES.items():
        if call in calls_in(text, syntax):
            return name
    return None


def syntax_described_in(prompt: str) -> str | None:
    """Return the name of the syntax that a prompt tells the model to use, if there is one."""
    for name, syntax in SYNTAXES.items():
        if re.search(syntax.description, prompt):
            return name
    return None
