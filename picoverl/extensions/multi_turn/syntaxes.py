"""The syntax of each model family's tool calls, and the search for calls in a message."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from picoverl.extensions.multi_turn import parsers
from picoverl.extensions.multi_turn.parsers import NAME, ToolCall
from picoverl.prompts import responses

MAX_MALFORMED = 16  # each may cost a search to the end of the message, and a model may loop
# What some syntaxes write around their calls, and no parser reads.
_FRAMES = re.compile(
    r"<｜tool▁calls▁(begin|end)｜>|</?｜DSML｜ ?\w*calls>|</?minimax:tool_call>|<\|python_tag\|>"
    r"|<\|tool_calls_section_(begin|end)\|>|(<\|start\|>assistant ?)?(<\|channel\|>commentary ?)?$"
)


class Syntax(NamedTuple):
    start: str  # a pattern for the start of a call
    parse: parsers.Parser
    form: str  # how the syntax is shown to the model
    description: str  # a pattern that finds a chat template's own description of the syntax


def _function_tags(tag: str) -> Syntax:
    """Return Qwen3-Coder's syntax, with this tag around a call."""
    return Syntax(
        start=f"<{tag}>",
        parse=parsers.tags(
            name=r"<function=([^>\n]+)>",
            key=r"<parameter=([^>\n]+)>",
            value=r"\n?(?P<value>.*?)\n?</parameter>",
            end=rf"</function>\s*</{tag}>",
        ),
        form=f"<{tag}><function=NAME><parameter=KEY>VALUE</parameter></function></{tag}>",
        description=rf"<{tag}>\s*<function=",
    )


def _invoke_tags(prefix: str, form: str) -> Syntax:
    """Return a syntax of invoke and parameter tags. The pattern `prefix` starts their names."""
    return Syntax(
        start=f"<{prefix}invoke ",
        parse=parsers.tags(
            name=r'name="([^"]+)">',
            key=rf'<{prefix}parameter name="([^"]*)"',
            value=rf'(?: string="(?:(?P<is_text>true)|false)")?>(?P<value>.*?)</{prefix}parameter>',
            end=f"</{prefix}invoke>",
        ),
        form=form,
        description=f"<{prefix}invoke ",
    )


def _in_deepseeks_section(call: str) -> str:
    return (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )


# The first that fits a template is chosen. So those that extend hermes's tags come before it, and
# bare JSON, which stands inside others, comes last.
SYNTAXES = {
    "qwen3_coder": _function_tags("tool_call"),
    "seed": _function_tags("seed:tool_call"),
    "glm": Syntax(
        start="<tool_call>",
        parse=parsers.tags(
            name=f"({NAME})",
            key=r"<arg_key>([^<]*)</arg_key>",
            value=r"\s*<arg_value>(?P<value>.*?)</arg_value>",
            end="</tool_call>",
        ),
        form="<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        description="<arg_key>",
    ),
    "hermes": Syntax(
        start="<tool_call>",
        parse=parsers.hermes,
        form='<tool_call>{"name": ..., "arguments": {...}}</tool_call>',
        description="<tool_call>",
    ),
    "gpt-oss": Syntax(
        start=r"to=functions\.",
        parse=parsers.json_after(r"(?P<name>[\w-]+)[^{]*?<\|message\|>"),
        form="<|channel|>commentary to=functions.NAME<|message|>{...}",
        description="namespace functions",
    ),
    "mistral": Syntax(
        start=r"\[TOOL_CALLS\]",
        parse=parsers.json_after(rf"(?P<name>{NAME})\s*(?:\[CALL_ID\](?P<id>\w+))?\s*\[ARGS\]"),
        form="[TOOL_CALLS]NAME[ARGS]{...}",
        description=r"\[TOOL_CALLS\]\w",
    ),
    "mistral_json": Syntax(
        start=r"\[TOOL_CALLS\]",
        parse=parsers.json_list,
        form='[TOOL_CALLS][{"name": ..., "arguments": {...}}]',
        description=r"\[TOOL_CALLS\] ?\[",
    ),
    "gemma4": Syntax(
        start=r"<\|tool_call>",
        parse=parsers.gemma,
        form='<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:NUMBER}<tool_call|>',
        description=r"<\|tool_call>",
    ),
    "deepseek_v3": Syntax(
        start="<｜tool▁call▁begin｜>",
        parse=parsers.json_after(
            header=rf"function\s*<｜tool▁sep｜>\s*(?P<name>{NAME})\s*```json",
            end=r"```\s*<｜tool▁call▁end｜>",
        ),
        form=_in_deepseeks_section("function<｜tool▁sep｜>NAME\n```json\n{...}\n```"),
        description="<｜tool▁call▁begin｜>function<",
    ),
    "deepseek_v31": Syntax(
        start="<｜tool▁call▁begin｜>",
        parse=parsers.json_after(rf"(?P<name>{NAME})\s*<｜tool▁sep｜>", end="<｜tool▁call▁end｜>"),
        form=_in_deepseeks_section("NAME<｜tool▁sep｜>{...}"),
        description="<｜tool▁call▁begin｜>",
    ),
    "deepseek_v4": _invoke_tags(
        prefix="｜DSML｜ ?",
        form='<｜DSML｜tool_calls><｜DSML｜invoke name="NAME"><｜DSML｜parameter name="KEY" '
        'string="true">TEXT</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜tool_calls>',
    ),
    "minimax": _invoke_tags(
        prefix="",
        form='<minimax:tool_call><invoke name="NAME"><parameter name="KEY">VALUE</parameter>'
        "</invoke></minimax:tool_call>",
    ),
    "kimi": Syntax(
        start=r"<\|tool_call_begin\|>",
        parse=parsers.json_after(
            header=rf"(?P<id>(?:functions\.)?(?P<name>{NAME})(?::\d+)?)"
            r"\s*<\|tool_call_argument_begin\|>",
            end=r"<\|tool_call_end\|>",
        ),
        form="<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0"
        "<|tool_call_argument_begin|>{...}<|tool_call_end|><|tool_calls_section_end|>",
        description=r"<\|tool_call_begin\|>",
    ),
    "lfm2": Syntax(
        start=r"<\|tool_call_start\|>",
        parse=parsers.python_calls(opener=r"\[", end=r"\]\s*<\|tool_call_end\|>"),
        form="<|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>",
        description=r"<\|tool_call_start\|>",
    ),
    "olmo3": Syntax(
        start="<function_calls>",
        parse=parsers.python_calls(opener="", end="</function_calls>"),
        form="<function_calls>NAME(KEY=VALUE)</function_calls>",
        description="<function_calls>",
    ),
    "llama3_json": Syntax(
        start=r'\{(?=\s*"(?:name|type|parameters)")',
        parse=parsers.bare_json,
        form='{"name": ..., "parameters": {...}}',
        description=r'\{"name": [^"][^{]*"parameters":',
    ),
}


class Found(NamedTuple):
    """What a parser has read at one place of a message."""

    calls: list[ToolCall | None]  # [None] for a malformed one
    start: int
    end: int


def _search(message: str, syntax: Syntax, awaited: str) -> list[Found]:
    """Return the calls outside a message's reasoning blocks, and where they are.

    If the message starts inside a block, `awaited` is that block's closer. One pass from the left
    finds both calls and blocks, so that a "<think>" inside an argument opens no block.
    """
    found: list[Found] = []
    malformed = 0
    call_or_marker = re.compile(f"(?P<call>{syntax.start})|{responses.MARK.pattern}")
    position = responses.after(message, 0, awaited)
    while malformed < MAX_MALFORMED and (match := call_or_marker.search(message, position)):
        position = match.end()
        if match["call"]:
            try:
                calls, position = syntax.parse(message, position)
                found.append(Found([*calls], match.start(), position))
            except parsers.ERRORS:
                found.append(Found([None], match.start(), position))
                malformed += 1
        elif match[0] in responses.CLOSERS:  # an opener, so skip its block
            position = responses.after(message, position, responses.CLOSERS[match[0]])
        else:  # a closer without an opener, so everything before it was reasoning
            found, malformed = [], 0
    return found


def _search_any(
    message: str, syntaxes: Sequence[Syntax], tool_names: Collection[str], awaited: str
) -> list[Found]:
    """Search in the first syntax or, failing that, in another that calls a known tool."""
    first, *others = syntaxes
    found = _search(message, first, awaited)
    if any(_calls_of(found)):
        return found
    for syntax in others:
        if _calls_of(found) and syntax.start != first.start:
            continue  # it could only find a part of a malformed call
        other = _search(message, syntax, awaited)
        if any(call and call.name in tool_names for call in _calls_of(other)):
            return other
    return found


def _calls_of(found: list[Found]) -> list[ToolCall | None]:
    return [call for each in found for call in each.calls]


def calls_in(message: str, syntax: Syntax) -> list[ToolCall | None]:
    """Return a message's calls in one syntax, with None for each malformed one."""
    return _calls_of(_search(message, syntax, awaited=""))


def calls_in_any(
    message: str, syntaxes: Sequence[Syntax], tool_names: Collection[str], awaited: str = ""
) -> list[ToolCall | None]:
    """Return a message's calls in whichever of these syntaxes it uses."""
    return _calls_of(_search_any(message, syntaxes, tool_names, awaited))


def take_calls(
    message: str, syntaxes: Sequence[Syntax], tool_names: Collection[str], awaited: str = ""
) -> tuple[str, list[ToolCall]]:
    """Return a message without its well-formed calls, and those calls."""
    found = [x for x in _search_any(message, syntaxes, tool_names, awaited) if any(x.calls)]
    if not found:
        return message, []
    rest, position = "", 0
    for each in found:
        rest += _FRAMES.sub("", message[position : each.start])
        position = each.end
    rest += _FRAMES.sub("", message[position:])
    return rest.rstrip(), list(filter(None, _calls_of(found)))


def syntax_of(text: str, call: ToolCall) -> str | None:
    """Return the name of the syntax in which `text` holds this call, if there is one."""
    for name, syntax in SYNTAXES.items():
        found = filter(None, calls_in(text, syntax))
        if any((other.name, other.arguments) == (call.name, call.arguments) for other in found):
            return name
    return None


def syntax_described_in(prompt: str) -> str | None:
    """Return the name of the syntax that a prompt tells the model to use, if there is one."""
    for name, syntax in SYNTAXES.items():
        if re.search(syntax.description, prompt):
            return name
    return None
