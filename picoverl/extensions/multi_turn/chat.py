"""Works out the tokens between two of the model's turns, as its chat template would write them.

Templates may rewrite earlier turns, as Qwen3's does when it drops their reasoning. So the template
never sees what was sampled: it gets a marker in its place, and only the text after that is used.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from picoverl.errors import ConfigError
from picoverl.extensions.multi_turn import syntaxes
from picoverl.prompts import tokens
from picoverl.prompts.responses import Reader
from picoverl.prompts.tokens import Messages

# These use private-use characters, which no template writes or treats specially.
_MARKER = "\ue000sampled\ue000"
_PROBE = "\ue001"

_QUESTION = {"role": "user", "content": "question"}
_SAMPLED_TURN = {"role": "assistant", "content": _MARKER}
_CALL_ID = "123456789"  # some templates insist on nine characters


def _message_with_call(name: str, arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    call = {"type": "function", "id": _CALL_ID, "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Chat:
    """A tokenizer's chat template. What it can do is found out by rendering examples."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], options: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.options = options  # for the template
        self.reader = Reader(tokenizer, stop_ids)
        if not (tokenizer.chat_template and self._shows_role("user")):
            raise ConfigError(
                "rollout.multi_turn needs a chat template that can write several turns. "
                "Set model.custom_chat_template, or use a chat model."
            )
        # Some templates show a reply only after a call, from which they take the tool's name.
        shows_bare_reply = self._shows_role("tool")
        self.reply_needs_call = not shows_bare_reply and self._shows_role("tool", called=["tool"])
        self.has_tool_role = shows_bare_reply or self.reply_needs_call
        called = ["tool", "tool"] if self.reply_needs_call else []
        self.shows_several_replies = self._shows_role("tool", called, count=2)

        finished = self.render([_QUESTION, _SAMPLED_TURN], add_generation_prompt=False)
        self.turn_end_ids = self._encode(finished.partition(_MARKER)[2])

    def render(self, messages: Messages, **extra_options: Any) -> str:
        options = {**self.options, "add_generation_prompt": True, **extra_options}
        return tokens.render(messages, self.tokenizer, options)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    # What the template can do

    def _shows_role(self, role: str, called: Sequence[str] = (), count: int = 1) -> bool:
        """Return whether the template writes `count` messages of this role after a model's turn."""
        observations = [{"role": role, "content": _PROBE}] * count
        try:
            return self._text_after_turn([_QUESTION], observations, called).count(_PROBE) >= count
        except ValueError:
            return False

    def shows_tools(self, schemas: list[Any]) -> bool:
        return self.render([_QUESTION], tools=schemas) != self.render([_QUESTION], tools=None)

    def syntax_names(self, schemas: list[Any]) -> list[str]:
        """Return the syntaxes in which this template may lead the model to write a call.

        There are none if it writes calls in a syntax that is not known.
        """
        example = syntaxes.ToolCall("probing", {"first": "one", "second": "two"})
        for arguments in (example.arguments, json.dumps(example.arguments)):  # templates differ
            with suppress(ValueError):
                messages = [_QUESTION, _message_with_call(example.name, arguments)]
                text = self.render(messages, tools=schemas, add_generation_prompt=False)
                if example.name in text:
                    after_question = text.rpartition(_QUESTION["content"])[2]
                    written = syntaxes.syntax_of(after_question, example)
                    return [written] if written else []

        described = syntaxes.syntax_described_in(self.render([_QUESTION], tools=schemas))
        if described:
            return [described]
        if not self.shows_tools(schemas):
            return ["hermes"]  # the template is extended to describe it
        return ["hermes", *syntaxes.SYNTAXES]  # the model is not told, and uses the one it knows

    # Between text and tokens

    def text_of(self, sampled: list[int]) -> str:
        """Decode a turn without its stop token. Special tokens stay, as <tool_call> may be one."""
        if sampled[-1] in self.stop_ids:
            sampled = sampled[:-1]
        vocab_size = len(self.tokenizer)  # a model may have more logits than this
        return str(self.tokenizer.decode([token for token in sampled if token < vocab_size]))

    def ids_between(
        self,
        prompt: Messages,
        last_sampled: int,
        observations: Messages,
        max_tokens: int = 2**30,
        called: Sequence[str] = (),
    ) -> list[int]:
        """Return the ids from the end of the model's turn to the start of its next one.

        Text far beyond `max_tokens` is not tokenised. `called` names the tools that were called.
        """
        if observations[0]["role"] == "tool" and not self.has_tool_role:
            replies = []
            for message in observations:
                replies.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            observations = [{"role": "user", "content": "\n".join(replies)}]
        elif len(observations) > 1 and not self.shows_several_replies:
            replies = [message["content"] for message in observations]
            observations = [{"role": "tool", "content": "\n".join(replies)}]
        if not self.reply_needs_call:
            called = ()
        text = self._text_after_turn(prompt, list(map(self._escaped, observations)), called)

        limit = max(max_tokens, 1024)
        ids, _ = tokens.encode_enough(lambda size: self._encode(text[:size]), limit, len(text))
        if last_sampled in self.stop_ids:
            return self._without_turn_end(ids, last_sampled)
        return ids

    def _text_after_turn(
        self, prompt: Messages, observations: Messages, called: Sequence[str]
    ) -> str:
        """Return what the template writes after the content of a turn, with these observations."""
        if prompt[-1]["role"] == "assistant":  # some templates refuse two of these in a row
            prompt = prompt[:-1]
        if not called:
            return self.render([*prompt, _SAMPLED_TURN, *observations]).partition(_MARKER)[2]

        messages = [*prompt, _message_with_call(called[0], {"sampled": _MARKER})]
        for message, name in zip(observations, called, strict=False):
            messages.append(message | {"name": name, "tool_call_id": _CALL_ID})
        text = self.render(messages).partition(_MARKER)[2]
        # Skip the rest of the made-up call, which ends at the first stop token.
        end_of_call = len(text)
        for stop_id in self.stop_ids:
            position = text.find(self.tokenizer.decode([stop_id]))
            if position >= 0:
                end_of_call = min(end_of_call, position)
        return text[end_of_call:]

    def _without_turn_end(self, ids: list[int], sampled_stop: int) -> list[int]:
        """Drop the template's own end of the turn, since the model has sampled a stop token."""
        end = next((index for index, token in enumerate(ids) if token in self.stop_ids), None)
        if end is None or self.tokenizer.decode(ids[:end]).strip():
            return ids
        if ids[end] in self.turn_end_ids or ids[end] == sampled_stop:
            return ids[end + 1 :]
        return ids  # in GLM's template, this stop token opens the next turn and gives its role

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """Put a zero-width space in special tokens, so that a tool's "<|im_end|>" ends no turn."""
        content = message["content"].encode(errors="replace").decode()  # for lone surrogates
        content = self.reader.special.sub(lambda tag: f"{tag[0][0]}\u200b{tag[0][1:]}", content)
        return message | {"content": content}
