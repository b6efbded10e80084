"""The tokens between two of the model's turns, as its chat template would write them.

Templates may rewrite earlier turns, as Qwen3's does when it drops their reasoning. So the template
never sees what was sampled: it gets a marker in its place, and only what follows that is used.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from picoverl.errors import ConfigError, notice
from picoverl.extensions.multi_turn import syntaxes
from picoverl.prompts import tokens
from picoverl.prompts.responses import Reader
from picoverl.prompts.tokens import Messages

MARKER = "\ue000sampled\ue000"  # private-use characters, which no template treats specially
_QUESTION = [{"role": "user", "content": "question"}]
_CALL_ID = "123456789"  # some templates insist on nine characters
_TURN = {"role": "assistant", "content": MARKER}


def _calling(name: str, arguments: Any) -> dict[str, Any]:
    call = {
        "type": "function",
        "id": _CALL_ID,
        "function": {"name": name, "arguments": arguments},
    }
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Chat:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], options: dict[str, Any]) -> None:
        self.tokenizer, self.stop_ids, self.options = tokenizer, stop_ids, options
        self.reader = Reader(tokenizer, stop_ids)
        self.special = self.reader.special
        if not (tokenizer.chat_template and self._shows("user")):
            raise ConfigError(
                "rollout.multi_turn needs a chat template that can write several turns. "
                "Set model.custom_chat_template, or use a chat model."
            )
        # Some templates show a reply only after a call, from which they take the tool's name.
        shows_any_reply = self._shows("tool")
        self.needs_call = not shows_any_reply and self._shows("tool", ["tool"])
        self.has_tool_role = shows_any_reply or self.needs_call
        ending = self.render([*_QUESTION, _TURN], add_generation_prompt=False).partition(MARKER)[2]
        self.closers = tokenizer(ending, add_special_tokens=False)["input_ids"]

    def _shows(self, role: str, called: Sequence[str] = ()) -> bool:
        observation = {"role": role, "content": "\ue001"}
        try:
            return "\ue001" in self._after_the_turn(_QUESTION, [observation], called)
        except ValueError:
            return False

    def render(self, messages: Messages, **more: Any) -> str:
        options = {**self.options, "add_generation_prompt": True, **more}
        return tokens.render(messages, self.tokenizer, options)

    def shows_tools(self, schemas: list[Any]) -> bool:
        return self.render(_QUESTION, tools=schemas) != self.render(_QUESTION, tools=None)

    def syntax(self, schemas: list[Any]) -> str | None:
        """That in which the template writes a call, or else describes one. None if unknown."""
        example = syntaxes.ToolCall("probing", {"first": "one", "second": "two"})
        for arguments in (example.arguments, json.dumps(example.arguments)):
            with suppress(ValueError):
                messages = [*_QUESTION, _calling(example.name, arguments)]
                text = self.render(messages, tools=schemas, add_generation_prompt=False)
                if example.name in text:
                    return syntaxes.writing(example, text.rpartition("question")[2])
        described = syntaxes.described_in(self.render(_QUESTION, tools=schemas))
        if described is None and self.shows_tools(schemas):
            notice(
                "warning: the chat template lists tools, but shows no way to call one. Reading "
                "calls as hermes, unless rollout.multi_turn.format names another syntax."
            )
        return described or "hermes"

    def _after_the_turn(
        self, prompt: Messages, observations: Messages, called: Sequence[str] = ()
    ) -> str:
        if prompt[-1]["role"] == "assistant":  # some templates refuse two in a row
            prompt = prompt[:-1]
        if not called:
            return self.render([*prompt, _TURN, *observations]).partition(MARKER)[2]
        turn = _calling(called[0], {"sampled": MARKER})
        replies = [m | {"name": called[0], "tool_call_id": _CALL_ID} for m in observations]
        text = self.render([*prompt, turn, *replies]).partition(MARKER)[2]
        # The call ends at a stop token.
        stops = [self.tokenizer.decode([each]) for each in self.stop_ids]
        return text[min((text.find(x) for x in stops if x in text), default=len(text)) :]

    def text_of(self, sampled: list[int]) -> str:
        """Special tokens stay, since <tool_call> may be one."""
        body = sampled[:-1] if sampled[-1] in self.stop_ids else sampled
        size = len(self.tokenizer)
        return str(self.tokenizer.decode([each for each in body if each < size]))

    def ids_between(
        self,
        prompt: Messages,
        last_sampled: int,
        observations: Messages,
        room: int = 2**30,
        called: Sequence[str] = (),
    ) -> list[int]:
        """From the end of the model's turn to the start of its next one, unless far over `room`.

        `called` names the tools that the turn has called.
        """
        if observations[0]["role"] == "tool" and not self.has_tool_role:
            replies = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in observations)
            observations = [{"role": "user", "content": "\n".join(replies)}]
        observations = [m | {"content": self._as_text(m["content"])} for m in observations]
        text = self._after_the_turn(prompt, observations, called if self.needs_call else ())
        ids = tokens.encode_enough(
            lambda size: self.tokenizer(text[:size], add_special_tokens=False)["input_ids"],
            max(room, 1024),
            len(text),
        )[0]
        if last_sampled in self.stop_ids:  # the model has closed its turn already
            end = next((index for index, each in enumerate(ids) if each in self.stop_ids), None)
            if end is not None and not self.tokenizer.decode(ids[:end]).strip():
                # In GLM's template the stop token opens the next turn, and says whose it is.
                is_spare = ids[end] in self.closers or ids[end] == last_sampled
                return ids[end + 1 :] if is_spare else ids
        return ids

    def _as_text(self, content: str) -> str:
        """A zero-width space keeps a tool's "<|im_end|>" from ending the turn."""
        content = content.encode(errors="replace").decode()  # half a surrogate pair
        return self.special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", content)
