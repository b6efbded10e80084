"""Turns responses into text: all that the model wrote, or its answer without the reasoning."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from picoverl.prompts import tokens
from picoverl.prompts.tokens import Messages

if TYPE_CHECKING:
    from config import DataConfig
    from data import Batch

CLOSERS = {  # the marker that opens a reasoning block, and the one that closes it
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
    "<|content_thinking|>": "<|end_message|>",
    "to=self<|message|>": "<|eom|>",
}
_MESSAGE_ENDS = {"<|end|>", "<|end_message|>", "<|eom|>"}  # these close other things too
# This matches any opener, and any closer that closes only reasoning.
MARK = re.compile("|".join(map(re.escape, sorted({*CLOSERS, *CLOSERS.values()} - _MESSAGE_ENDS))))
# Where the reasoning is a message of its own, these frame the message with the answer.
_ANSWER_FRAME = re.compile(
    r"(<\|start\|>assistant)?(<\|channel\|>final| ?to=user)<\|message\|>"
    r"|(<\|message_model\|>)?<\|content_text\|>|<\|end_message\|>"
)

CONTEXT_TOKENS = 128  # how far before a turn a template may have opened a reasoning block


def after(text: str, position: int, closer: str) -> int:
    """Return the position after the next `closer`. A block that never closes takes the rest."""
    end = text.find(closer, position)
    if end < 0:
        return len(text)
    return end + len(closer)


def split_reasoning(text: str, awaited: str = "") -> tuple[str, str]:
    """Return the text inside the reasoning blocks, and the text outside them.

    If the text starts inside a block, `awaited` is its closer.
    """
    kept: list[str] = []
    position = after(text, 0, awaited)
    blocks = [text[:position].removesuffix(awaited)]
    while mark := MARK.search(text, position):
        kept.append(text[position : mark.start()])
        if mark[0] in CLOSERS:  # an opener
            position = after(text, mark.end(), CLOSERS[mark[0]])
            blocks.append(text[mark.end() : position].removesuffix(CLOSERS[mark[0]]))
        else:  # a closer without an opener, so everything before it was reasoning
            blocks += kept
            kept.clear()
            position = mark.end()
    kept.append(text[position:])
    reasoning = "\n".join(filter(None, map(str.strip, blocks)))
    return reasoning, _ANSWER_FRAME.sub("", "\n".join(filter(None, kept)))


def without_reasoning(text: str, awaited: str = "") -> str:
    _, outside = split_reasoning(text, awaited)
    return outside


class TurnStart(NamedTuple):
    """The part of a turn that stands before its first sampled token."""

    prefill: str  # the prompt's last message, if the model continues it
    awaited: str  # the closer of a reasoning block that the template has opened, or ""

    def said(self, sampled: str) -> str:
        """Return the whole turn without its reasoning, given the text that was sampled."""
        message = self.prefill + sampled
        outside = without_reasoning(message, self.awaited)
        if outside == message:
            return message
        return outside.strip()  # the blank lines around a block belong to it


def continues_prompts(cfg: DataConfig) -> bool:
    """Return whether the model continues a prompt that ends with the assistant's message."""
    return bool(tokens.template_options(cfg, []).get("continue_final_message"))


def _membership_test(ids: Collection[int]) -> Callable[[np.ndarray], np.ndarray]:
    """Return `np.isin(..., ids)` as a table lookup, which is many times faster on short rows."""
    table = np.zeros(max(ids, default=0) + 2, dtype=bool)  # larger ids clip to the last entry
    table[list(ids)] = True
    return functools.partial(table.take, mode="clip")


class Reader:
    """Decodes a batch's responses for the scorers and the logs.

    `continues` is the result of `continues_prompts`.
    """

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], continues: bool = False) -> None:
        special = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                special[token_id] = token.content
        self.tokenizer = tokenizer
        self.continues = continues
        matches_nothing = "(?!)"
        self.special = re.compile("|".join(map(re.escape, special.values())) or matches_nothing)
        self.is_special = _membership_test(special)
        self.is_stop = _membership_test(stop_ids)

    def texts(self, batch: Batch, rows: Sequence[int]) -> list[str]:
        """Decode these rows. Special tokens that the model wrote stay, except its stop tokens."""
        if batch.is_from_agent:  # its last reply, as the program has received it
            last_messages = (batch.messages[row][-1:] for row in rows)
            return ["".join(each["content"] for each in last) for last in last_messages]
        kept = []
        for row in rows:
            ids = batch.response(row).numpy()
            is_hidden = self.is_stop(ids)
            if batch.messages:  # between turns, hide the special tokens that the template wrote
                is_sampled = batch.mask[row, : len(ids)].numpy()
                is_hidden = np.where(is_sampled, is_hidden, self.is_special(ids))
            kept.append(torch.from_numpy(ids[~is_hidden]))
        return tokens.decode(kept, self.tokenizer, keep_special=True)

    def turns(self, batch: Batch, row: int, text: str) -> Messages:
        """Return the messages after the prompt, with the model's as `TurnStart.said` reads them.

        `text` is the row's from `texts`.
        """
        if batch.is_from_agent:  # its last reply has been read already
            return [{"role": "assistant", "content": text}]
        prompt = batch.prompts[row]
        turns = [{"role": "assistant", "content": text}]
        positions = [0]  # where the model's turns start in the response
        if batch.messages:
            turns = batch.messages[row]
            mask_rises = batch.mask[row].int().diff() == 1
            positions += (mask_rises.nonzero()[:, 0] + 1).tolist()

        read = []
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                position = positions.pop(0) if positions else 0  # the mask may not show a turn
                before = torch.cat([prompt.ids, batch.response_ids[row, :position]])
                start = self.turn_start(before, prompt.messages + turns[:index])
                turn = turn | {"content": start.said(turn["content"])}
            read.append(turn)
        return read

    def answer(self, turns: Messages) -> str:
        """Join the model's own turns, without special tokens. A tool could echo the answer."""
        said = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        return self.special.sub("", "\n".join(said))

    def prefill(self, messages: Messages) -> str:
        """Return the text that the model continues after these messages, or ""."""
        if self.continues and messages and messages[-1]["role"] == "assistant":
            return messages[-1].get("content") or ""
        return ""

    def turn_start(self, before: Tensor, messages: Messages) -> TurnStart:
        """Return how the turn starts that follows these messages. Their ids end with `before`."""
        prefill = self.prefill(messages)
        length = CONTEXT_TOKENS + len(prefill.encode())  # no token is shorter than a byte
        (context,) = tokens.decode([before[-length:]], self.tokenizer, keep_special=True)
        if prefill:
            if context.endswith(prefill.rstrip()):  # the template has trimmed it
                prefill = prefill.rstrip()
            context = context.rstrip().removesuffix(prefill.strip())
        return TurnStart(prefill, self._awaited(context, messages))

    def _awaited(self, context: str, messages: Messages) -> str:
        """Return the closer of the reasoning block that is open after this text, or ""."""
        marks = list(MARK.finditer(context))
        if not marks or marks[-1][0] not in CLOSERS:
            return ""
        opener = marks[-1][0]
        rest = context[marks[-1].end() :]
        if CLOSERS[opener] in rest or self._is_only_mentioned(opener, rest, messages):
            return ""
        return CLOSERS[opener]

    def _is_only_mentioned(self, opener: str, rest: str, messages: Messages) -> bool:
        """Return whether the opener is part of an instruction, as in "Reason inside <think> tags".

        In that case `rest`, the text after it, holds the remainder of that message or a special
        token of the template.
        """
        if not rest.strip():
            return False
        if self.special.search(rest):
            return True
        for message in messages:
            content = str(message.get("content"))
            if message["role"] != "assistant" and opener in content:
                remainder = content.rpartition(opener)[2].rstrip()
                if rest.startswith(remainder):
                    return True
        return False
