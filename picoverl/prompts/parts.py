"""Checks that a chat template has written every part of a conversation.

No template is trusted, or listed. A conversation is rendered twice: as it is, and with a numbered
marker in place of each part's text. The markers show a part that is dropped even though its words
stand elsewhere too. The real text shows a part that the template cuts or edits.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from picoverl.prompts import responses
from picoverl.prompts.tokens import Messages

Options = dict[str, Any]

# Only some templates know these fields of a message, so they are passed on as they are written.
OTHER_FIELDS = (
    "tools",
    "functions",
    "function_calls",
    "tool_responses",
    "tool_results",
    "documents",
)

_MARK = re.compile(f"({responses.MARK.pattern})")
_ESCAPE = re.compile(r"\\(?:u00[01][0-9a-f]|[bfnrt])|&#?\w+;")  # JSON's and HTML's
_NOT_A_WORD = re.compile(r"[\W_]+")
_COMMAND = re.compile(r"(<[^<>\s]{1,40}>|/\w+)")  # such as <image> or /no_think


class Part(NamedTuple):
    kind: str  # "message", "reasoning", "call", "tool" or "field"
    name: str  # for an error message
    turn: int  # the index of its message, or -1 for a tool
    marker: str  # empty if the copy keeps the part as it is
    texts: list[str]


class Marked:
    """A conversation's parts, and a copy of it that has their markers in place of their texts."""

    def __init__(self, messages: Messages, options: Options, word: str = "marker") -> None:
        self.word = word
        self.call_ids: dict[str, str] = {}
        self.parts: list[Part] = []
        self.messages = [self._message(message, turn) for turn, message in enumerate(messages)]
        self.options = dict(options)
        if options.get("tools"):
            self.options["tools"] = list(map(self._tool, options["tools"]))

    @property
    def shape(self) -> int:
        """Return a number that conversations share if they differ only in their texts."""
        return hash(repr((self.messages, self.options)))

    def _add(self, kind: str, name: str, turn: int, *texts: str) -> str:
        marker = f"{self.word}{len(self.parts)}end"
        self.parts.append(Part(kind, name, turn, marker, list(texts)))
        return marker

    def _message(self, message: dict[str, Any], turn: int) -> dict[str, Any]:
        marked = dict(message)
        name = f"message {turn + 1}"
        if reasoning := message.get("reasoning_content"):
            reasoning_name = f"the reasoning of {name}"
            marked["reasoning_content"] = self._add("reasoning", reasoning_name, turn, reasoning)
        if isinstance(message.get("content"), str):
            marked["content"] = self._content(message, turn)
        for field in OTHER_FIELDS:
            if texts := list(_texts_in(message.get(field), with_keys=False)):
                self.parts.append(Part("field", f"the field {field} of {name}", turn, "", texts))
        if "tool_call_id" in message:
            marked["tool_call_id"] = self._call_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [
                self._call(call, f"call {number} of {name}", turn)
                for number, call in enumerate(calls, start=1)
            ]
        return marked

    def _content(self, message: dict[str, Any], turn: int) -> str:
        """Mark the texts between the marks of reasoning, since a template may keep only some."""
        role = message["role"]
        pieces = _MARK.split(message["content"])  # texts and marks alternate
        for index in range(0, len(pieces), 2):
            if not pieces[index].strip():
                continue
            is_before_closer = (
                index + 1 < len(pieces) and pieces[index + 1] not in responses.CLOSERS
            )
            is_after_opener = index > 0 and pieces[index - 1] in responses.CLOSERS
            if role == "assistant" and (is_before_closer or is_after_opener):
                kind, name = "reasoning", f"the reasoning of message {turn + 1}"
            else:
                kind, name = "message", f"message {turn + 1}, whose role is {role!r}"
            pieces[index] = self._add(kind, name, turn, pieces[index])
        return "".join(pieces)

    def _call(self, call: dict[str, Any], name: str, turn: int) -> dict[str, Any]:
        function = call.get("function", call)
        marked = {"name": self._add("call", name, turn, function["name"]), "arguments": {}}
        if arguments := function.get("arguments"):
            marker = self._add("call", f"the arguments of {name}", turn, *_texts_in(arguments))
            marked["arguments"] = {"key": marker}
        identified = {"id": self._call_id(call["id"])} if "id" in call else {}
        return call | identified | {"function": marked}

    def _call_id(self, given: Any) -> str:
        """Number the ids, which would otherwise give every conversation a shape of its own."""
        return self.call_ids.setdefault(str(given), f"call{len(self.call_ids):05}")

    def _tool(self, tool: Any) -> Any:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            return tool
        texts = [function["name"], function.get("description", ""), *_parameter_names(function)]
        marker = self._add("tool", f"the tool {function['name']}", -1, *map(str, texts))
        empty = {"type": "object", "properties": {}}
        return tool | {"function": {"name": marker, "description": "A tool.", "parameters": empty}}

    def dropped(self, text_for: Callable[[Part], str]) -> Iterator[Part]:
        """Yield the parts whose marker is not in their text, which renders the marked copy."""
        for part in self.parts:
            if part.marker not in text_for(part).lower():
                yield part

    def edited(self, text_for: Callable[[Part], str], template: str) -> Iterator[Part]:
        """Yield the parts that have lost words in their text, which renders the conversation."""
        for part in self.parts:
            rendered = text_for(part)
            if not all(_is_written(text, rendered, template) for text in part.texts):
                yield part


def _parameter_names(function: dict[str, Any]) -> list[str]:
    parameters = function.get("parameters")
    if not isinstance(parameters, dict):
        return []
    if "properties" in parameters or isinstance(parameters.get("type"), str):  # a JSON schema
        parameters = parameters.get("properties")
    return list(parameters) if isinstance(parameters, dict) else []


def _texts_in(value: Any, with_keys: bool = True) -> Iterator[str]:
    """Yield the strings and numbers in a nested value, and its keys if asked."""
    if isinstance(value, dict):
        value = [*value, *value.values()] if with_keys else list(value.values())
    if isinstance(value, list):
        for entry in value:
            yield from _texts_in(entry, with_keys)
    elif value is not None and not isinstance(value, bool):  # syntaxes spell these differently
        yield str(value)


def _is_written(text: str, rendered: str, template: str) -> bool:
    """Return whether a text's words are rendered, in a row. A template may trim or escape them."""
    text = text.strip()
    if text in rendered or json.dumps(text, ensure_ascii=False)[1:-1] in rendered:
        return True
    if json.dumps(text)[1:-1] in rendered:
        return True
    # A template may obey or replace a command that it knows, so look for the text around each.
    pieces = [""]
    for index, piece in enumerate(_COMMAND.split(text)):  # text and commands alternate
        if index % 2 and piece in template:
            pieces.append("")
        else:
            pieces[-1] += piece
    letters = _letters(rendered)
    return all(_letters(piece) in letters for piece in pieces)


def _letters(text: str) -> str:
    """Return only a text's letters and digits, without those of escapes like \\n."""
    return _NOT_A_WORD.sub("", _ESCAPE.sub("", text.replace("\\\\", "\\"))).lower()


def refusal(part: Part, messages: Messages) -> ValueError:
    """Return the error for a part that the chat template has left out, with a way to fix it."""
    fixes = {
        "message": "Merge it into another message",
        "reasoning": "Remove the reasoning or write it into the content",
        "call": "Give each call a message of its own, or write the calls into the content",
        "field": "Use the column tools, the field tool_calls, or messages with the role tool",
        "tool": "Describe the tools in the system message and set data.tools_key=null",
    }
    fix = fixes[part.kind]
    if part.kind == "message":
        message = messages[part.turn]
        if message["role"] == "system":
            fix = "Move its text, or data.system_prompt's, into the user's message"
        elif message["role"] not in ("user", "assistant", "tool"):
            fix = "Give it the role system, user, assistant or tool"
        elif message.get("tool_calls"):
            fix = "Give its text and its calls a message each"
    return ValueError(
        f"the chat template leaves out {part.name}. {fix}, or set model.custom_chat_template"
    )
