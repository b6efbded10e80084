"""The tokens between two of the model's turns, as its chat template would write them.

Templates may rewrite earlier turns, as Qwen3's does when it drops their reasoning. So the template
never sees what was sampled: it gets a marker in its place, and only what follows that is used.
"""

import re
from collections.abc import Collection
from typing import Any

from picoverl.errors import ConfigError
from picoverl.prompts import tokens
from picoverl.protocols import Messages

MARKER = "\ue000sampled\ue000"  # private-use characters, which no template treats specially
_QUESTION = [{"role": "user", "content": "question"}]


class Chat:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], options: dict[str, Any]) -> None:
        self.tokenizer, self.stop_ids, self.options = tokenizer, stop_ids, options
        added = tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special]
        self.special = re.compile("|".join(special) or "(?!)")
        if not (tokenizer.chat_template and self._shows("user")):
            raise ConfigError(
                "rollout.multi_turn needs a chat template that can write several turns. "
                "Set model.custom_chat_template, or use a chat model."
            )
        self.has_tool_role = self._shows("tool")

    def _shows(self, role: str) -> bool:
        observation = {"role": role, "content": "\ue001"}
        try:
            return "\ue001" in self._after_the_turn(_QUESTION, [observation])
        except ValueError:
            return False

    def render(self, messages: Messages, **more: Any) -> str:
        options = {**self.options, "add_generation_prompt": True, **more}
        return tokens.render(messages, self.tokenizer, options)

    def shows_tools(self, schemas: list[Any]) -> bool:
        return self.render(_QUESTION, tools=schemas) != self.render(_QUESTION, tools=None)

    def _after_the_turn(self, prompt: Messages, observations: Messages) -> str:
        text = self.render([*prompt, {"role": "assistant", "content": MARKER}, *observations])
        return text.partition(MARKER)[2]

    def text_of(self, sampled: list[int]) -> str:
        """Special tokens stay, since <tool_call> may be one."""
        body = sampled[:-1] if sampled[-1] in self.stop_ids else sampled
        size = len(self.tokenizer)
        return str(self.tokenizer.decode([each for each in body if each < size]))

    def ids_between(
        self, prompt: Messages, last_sampled: int, observations: Messages, room: int = 2**30
    ) -> list[int]:
        """From the end of the model's turn to the start of its next one, unless far over `room`."""
        if observations[0]["role"] == "tool" and not self.has_tool_role:
            replies = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in observations)
            observations = [{"role": "user", "content": "\n".join(replies)}]
        observations = [m | {"content": self._as_text(m["content"])} for m in observations]
        text = self._after_the_turn(prompt, observations)
        ids = tokens.enough(
            lambda size: self.tokenizer(text[:size], add_special_tokens=False)["input_ids"],
            max(room, 1024),
            len(text),
        )[0]
        if last_sampled in self.stop_ids:  # the model has closed its turn already
            end = next((index for index, each in enumerate(ids) if each in self.stop_ids), None)
            if end is not None and not self.tokenizer.decode(ids[:end]).strip():
                return ids[end + 1 :]
        return ids

    def _as_text(self, content: str) -> str:
        """A zero-width space keeps a tool's "<|im_end|>" from ending the turn."""
        content = content.encode(errors="replace").decode()  # half a surrogate pair
        return self.special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", content)
