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
    trial = _Trial(tokenizer)
    spelling = Spelling(marks=_reasoning_marks(template))
    spelling = trial.with_calls(spelling)
    spelling = trial.with_replies(spelling)
    spelling = trial.with_reasoning(spelling)
    return trial.with_roles(spelling)


class _Trial:
    """Renders examples. Each `with_` method settles some fields of a spelling, and returns it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def text_of(self, spelling: Spelling, messages: Messages) -> str:
        """Return the rendered messages, or "" if the template fails on them."""
        options = {"add_generation_prompt": False, "tools": [EXAMPLE_TOOL], "enable_thinking": True}
        try:
            return tokens.apply_template(spelling.apply(messages), self.tokenizer, options)
        except ValueError:
            return ""

    def first_that_shows(
        self, candidates: Iterable[Spelling], turn: Message, *expected: str
    ) -> Spelling | None:
        """Return the first spelling with which the template writes these words of a turn."""
        for candidate in candidates:
            text = self.text_of(candidate, [QUESTION, turn]).rpartition(QUESTION["content"])[2]
            # Python's own way to print the arguments shows that the template expected text.
            if all(word in text for word in expected) and "{'probe7key'" not in text:
                return candidate
        return None

    def with_calls(self, spelling: Spelling) -> Spelling:
        call = example_call("7")  # this id is too short for a template that insists on its own kind
        kinds_of_id = ("as given", "nine characters", "named")
        candidates = []
        for ids, is_null, as_text in itertools.product(kinds_of_id, (False, True), (False, True)):
            candidates.append(
                replace(spelling, ids=ids, null_content=is_null, arguments_as_text=as_text)
            )
        spelling = self.first_that_shows(candidates, call, "probe7tool", "probe7value") or spelling

        # Some templates give empty text a block of its own.
        with_null = replace(spelling, null_content=True)
        usual_length = len(self.text_of(spelling, [QUESTION, call]))
        if len(self.text_of(with_null, [QUESTION, call])) < usual_length:
            return self.first_that_shows([with_null], call, "probe7value") or spelling
        return spelling

    def with_replies(self, spelling: Spelling) -> Spelling:
        exchange = [QUESTION, example_call(), {"role": "tool", "content": PROBE}]
        with_names = replace(spelling, replies_need_names=True)
        if "probe7tool" in self.text_of(with_names, exchange).partition("probe7value")[2]:
            spelling = with_names
        writes_ids = "probe7id9" in self.text_of(spelling, [QUESTION, example_call("probe7id9")])
        return replace(spelling, replies_go_by_order=not writes_ids and spelling.ids != "named")

    def with_reasoning(self, spelling: Spelling) -> Spelling:
        answer = {"role": "assistant", "content": "answer", "reasoning_content": PROBE}
        call = example_call() | {"reasoning_content": PROBE}
        candidates = [replace(spelling, reasoning=name) for name in REASONING_FIELDS]
        as_part = replace(spelling, reasoning="part")
        prints_raw_parts = re.search(
            "['\"]thinking['\"]", self.text_of(as_part, [QUESTION, answer])
        )
        if not prints_raw_parts:
            candidates.append(as_part)
        found = self.first_that_shows(candidates, answer, PROBE, "answer")
        found = found or self.first_that_shows(candidates, call, PROBE)  # some write it only there
        if not found:
            return replace(spelling, reasoning="inline")
        if not found.marks:
            return found

        inline = {"role": "assistant", "content": found.with_inline_reasoning(answer)}
        _, closer = found.marks
        usual_blocks = self.text_of(found, [QUESTION, answer]).count(closer)
        inline_blocks = self.text_of(found, [QUESTION, inline]).count(closer)
        return replace(found, needs_reasoning_apart=inline_blocks > usual_blocks)

    def with_roles(self, spelling: Spelling) -> Spelling:
        unknown = []
        for role, standard in STANDARD_ROLES.items():
            message = {"role": role, "content": PROBE}
            example = [QUESTION, example_call(), message]
            if standard == "system":
                example = [message, QUESTION]
            if PROBE not in self.text_of(spelling, example):
                unknown.append(role)
        return replace(spelling, unknown_roles=tuple(unknown))


def _reasoning_marks(template: str) -> tuple[str, str] | None:
    """Return the marks of a reasoning block that the template mentions, if there are any."""
    for opener, closer in responses.CLOSERS.items():
        if opener in template or (closer in template and responses.MARK.fullmatch(closer)):
            return opener, closer
    return None
