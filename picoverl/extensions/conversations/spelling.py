"""Writes messages of the plain form as a particular chat template expects them.

Templates disagree on the field for reasoning, on whether arguments are an object or text, and on
more. No template is listed here: each question is settled by rendering an example both ways.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from picoverl.extensions.conversations.messages import REASONING_FIELDS, Message
from picoverl.prompts import responses, tokens
from picoverl.prompts.tokens import Messages

STANDARD_ROLES = {
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}

PROBE = "probe7text"
QUESTION = {"role": "user", "content": "question"}
EXAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe7tool",
        "description": "Probes.",
        "parameters": {"type": "object", "properties": {}},
    },
}


def example_call(call_id: str | None = None) -> Message:
    """Return an assistant's message that only calls `EXAMPLE_TOOL`."""
    function = {"name": "probe7tool", "arguments": {"probe7key": "probe7value"}}
    identified = {"id": call_id} if call_id else {}
    call = {"type": "function", **identified, "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@dataclass(frozen=True)
class Spelling:
    """What one template expects. The defaults change nothing in the plain form."""

    unknown_roles: tuple[str, ...] = ()  # those that become their `STANDARD_ROLES`
    reasoning: str = "reasoning_content"  # a field's name, "part" or "inline"
    marks: tuple[str, str] | None = None  # what opens and closes reasoning in the template's text
    needs_reasoning_apart: bool = False  # or it writes an empty block before one in the content
    arguments_as_text: bool = False
    null_content: bool = False  # for a message that only calls
    ids: str = "as given"  # or "nine characters", or "named"
    replies_need_names: bool = False
    replies_go_by_order: bool = False  # it writes no id, so a reply answers the call in its place

    def apply(self, messages: Messages) -> Messages:
        """Return the messages as the template expects them."""
        spelled = []
        unanswered: list[tuple[Any, dict[str, Any]]] = []  # each call's former id, and the call
        numbers = itertools.count()
        if self.replies_go_by_order:
            messages = _with_replies_in_order(messages)
        for message in map(dict, messages):
            if message["role"] in self.unknown_roles:
                message["role"] = STANDARD_ROLES[message["role"]]
            if written := message.get("tool_calls"):
                calls = [self._call(call, next(numbers)) for call in written]
                unanswered = list(zip([call.get("id") for call in written], calls, strict=True))
                message["tool_calls"] = calls
            if message["role"] == "tool" and unanswered:
                self._link_to_call(message, unanswered)
            if self.needs_reasoning_apart and message["role"] == "assistant":
                self._take_reasoning_from_content(message)
            if message.get("reasoning_content"):
                self._move_reasoning(message)
            if self.null_content and message.get("tool_calls") and not message.get("content"):
                message["content"] = None
            spelled.append(message)
        return spelled

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        if "function" not in call:  # a fork's own form
            return call
        function = dict(call["function"])
        if self.arguments_as_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        call = call | {"function": function}

        given = call.get("id", "")
        if self.ids == "named" and not given.startswith(f"functions.{function['name']}:"):
            call["id"] = f"functions.{function['name']}:{number}"
        elif self.ids == "nine characters" and not re.fullmatch("[a-zA-Z0-9]{9}", given):
            call["id"] = f"call{number:05}"
        return call

    def _link_to_call(self, reply: Message, unanswered: list[tuple[Any, dict[str, Any]]]) -> None:
        """Give a reply the id and name of its call: the one that it names, or else the next."""
        former_ids = [former_id for former_id, _ in unanswered]
        named = reply.get("tool_call_id")
        _, call = unanswered.pop(former_ids.index(named) if named in former_ids else 0)
        if "id" in call and (self.ids != "as given" or not named):
            reply["tool_call_id"] = call["id"]
        if self.replies_need_names:
            reply.setdefault("name", call.get("function", call)["name"])

    def _take_reasoning_from_content(self, message: Message) -> None:
        content = message.get("content")
        if not self.marks or not isinstance(content, str) or message.get("reasoning_content"):
            return
        opener, closer = self.marks
        reasoning, is_closed, answer = content.partition(closer)
        if is_closed:
            message["reasoning_content"] = reasoning.strip().removeprefix(opener).strip()
            message["content"] = answer.lstrip("\n")

    def _move_reasoning(self, message: Message) -> None:
        if self.reasoning == "inline" and self.marks:
            message["content"] = self.with_inline_reasoning(message)
            del message["reasoning_content"]
        elif self.reasoning == "part":
            thinking = {"type": "thinking", "thinking": message.pop("reasoning_content")}
            text = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [thinking, *text]
        elif self.reasoning != "inline":
            message[self.reasoning] = message.pop("reasoning_content")

    def with_inline_reasoning(self, message: Message) -> str:
        """Return a message's content, after its reasoning in the template's own marks."""
        reasoning = message.get("reasoning_content")
        if not reasoning or not self.marks:
            return str(message["content"])
        opener, closer = self.marks
        gap = "\n\n" if closer == "</think>" else ""
        return f"{opener}\n{reasoning.strip()}\n{closer}{gap}{message['content']}"


def _with_replies_in_order(messages: Messages) -> Messages:
    """Sort the replies to each message's calls into the order of those calls."""
    ordered = []
    call_ids: list[Any] = []
    for are_replies, group in itertools.groupby(
        messages, lambda message: "tool_call_id" in message
    ):
        run = list(group)
        if not are_replies:
            call_ids = [call.get("id") for call in run[-1].get("tool_calls", ())]
        elif all(reply["tool_call_id"] in call_ids for reply in run):
            run.sort(key=lambda reply: call_ids.index(reply["tool_call_id"]))
        ordered += run
    return ordered


def of(tokenizer: Any) -> Spelling:
    """Return the spelling that the tokenizer's chat template expects."""
    return _find(tokenizer, str(tokenizer.chat_template))


@functools.lru_cache(8)
def _find(tokenizer: Any, template: str) -> Spelling:
    def text_of(spelling: Spelling, messages: Messages) -> str:
        options = {"add_generation_prompt": False, "tools": [EXAMPLE_TOOL], "enable_thinking": True}
        try:
            return tokens.apply_template(spelling.apply(messages), tokenizer, options)
        except ValueError:
            return ""

    def first_that_shows(
        candidates: Iterable[Spelling], messages: Messages, *expected: str
    ) -> Spelling | None:
        for candidate in candidates:
            text = text_of(candidate, messages).rpartition(QUESTION["content"])[2]
            # Python's own way to print the arguments shows that the template expected text.
            if all(word in text for word in expected) and "{'probe7key'" not in text:
                return candidate
        return None

    spelling = Spelling(marks=_reasoning_marks(template))

    # Calls. An id that is too short shows whether the template insists on its own kind of id.
    ways = itertools.product(("as given", "nine characters", "named"), (False, True), (False, True))
    candidates = [
        replace(spelling, ids=ids, null_content=null_content, arguments_as_text=as_text)
        for ids, null_content, as_text in ways
    ]
    exchange = [QUESTION, example_call("7")]
    spelling = first_that_shows(candidates, exchange, "probe7tool", "probe7value") or spelling
    with_null = replace(spelling, null_content=True)
    is_shorter = len(text_of(with_null, exchange)) < len(text_of(spelling, exchange))
    if is_shorter:  # some templates give empty text a block of its own
        spelling = first_that_shows([with_null], exchange, "probe7value") or spelling

    # Replies
    exchange = [QUESTION, example_call(), {"role": "tool", "content": PROBE}]
    with_names = replace(spelling, replies_need_names=True)
    if "probe7tool" in text_of(with_names, exchange).partition("probe7value")[2]:
        spelling = with_names
    call_text = text_of(spelling, [QUESTION, example_call("probe7id9")])
    if "probe7id9" not in call_text and spelling.ids != "named":
        spelling = replace(spelling, replies_go_by_order=True)

    # Reasoning. Some templates write it only beside a call.
    candidates = [replace(spelling, reasoning=name) for name in REASONING_FIELDS]
    answer = {"role": "assistant", "content": "answer", "reasoning_content": PROBE}
    call = example_call() | {"reasoning_content": PROBE}
    as_part = replace(spelling, reasoning="part")
    if not re.search("['\"]thinking['\"]", text_of(as_part, [QUESTION, answer])):  # not printed raw
        candidates.append(as_part)
    spelling = (
        first_that_shows(candidates, [QUESTION, answer], PROBE, "answer")
        or first_that_shows(candidates, [QUESTION, call], PROBE)
        or replace(spelling, reasoning="inline")
    )
    if spelling.marks and spelling.reasoning != "inline":
        inline = {"role": "assistant", "content": spelling.with_inline_reasoning(answer)}
        closer = spelling.marks[1]
        usual_count = text_of(spelling, [QUESTION, answer]).count(closer)
        if text_of(spelling, [QUESTION, inline]).count(closer) > usual_count:
            spelling = replace(spelling, needs_reasoning_apart=True)

    # Roles
    unknown = []
    for role, standard in STANDARD_ROLES.items():
        message = {"role": role, "content": PROBE}
        example = [message, QUESTION] if standard == "system" else [*exchange[:2], message]
        if PROBE not in text_of(spelling, example):
            unknown.append(role)
    return replace(spelling, unknown_roles=tuple(unknown))


def _reasoning_marks(template: str) -> tuple[str, str] | None:
    """Return the marks of a reasoning block that the template mentions, if there are any."""
    for opener, closer in responses.CLOSERS.items():
        if opener in template or (closer in template and responses.MARK.fullmatch(closer)):
            return opener, closer
    return None
