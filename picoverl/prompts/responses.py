"""Turns responses into text: all that the model wrote, or its answer without the reasoning."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from picoverl.prompts import tokens
from picoverl.prompts.tokens import Messages

if TYPE_CHECKING:
    from data import Batch

CLOSERS = {  # the marker that opens a reasoning block, and the one that closes it
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
# This matches any opener or closer, except <|end|>, which closes other things too.
MARK = re.compile("|".join(map(re.escape, sorted({*CLOSERS, *CLOSERS.values()} - {"<|end|>"}))))
_FINAL_CHANNEL = re.compile(r"(<\|start\|>assistant)?<\|channel\|>final<\|message\|>")  # gpt-oss

CONTEXT_TOKENS = 128  # how far before a turn a template may have opened a reasoning block


def after(text: str, position: int, closer: str) -> int:
    """Return the position after the next `closer`. A block that never closes takes the rest."""
    end = text.find(closer, position)
    if end < 0:
        return len(text)
    return end + len(closer)


def without_reasoning(text: str, awaited: str = "") -> str:
    """Remove the reasoning blocks. If the text starts inside one, `awaited` is its closer."""
    kept: list[str] = []
    position = after(text, 0, awaited)
    while mark := MARK.search(text, position):
        if mark[0] in CLOSERS:  # an opener
            kept.append(text[position : mark.start()])
            position = after(text, mark.end(), CLOSERS[mark[0]])
        else:  # a closer without an opener, so everything before it was reasoning
            kept.clear()
            position = mark.end()
    kept.append(text[position:])
    return _FINAL_CHANNEL.sub("", "\n".join(filter(None, kept)))


def _membership_test(ids: Collection[int]) -> Callable[[np.ndarray], np.ndarray]:
    """Return `np.isin(..., ids)` as a table lookup, which is many times faster on short rows."""
    table = np.zeros(max(ids, default=0) + 2, dtype=bool)  # larger ids clip to the last entry
    table[list(ids)] = True
    return functools.partial(table.take, mode="clip")


class Reader:
    """Decodes a batch's responses for the scorers and the logs."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        special = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                special[token_id] = token.content
        self.tokenizer = tokenizer
        matches_nothing = "(?!)"
        self.special = re.compile("|".join(map(re.escape, special.values())) or matches_nothing)
        self.is_special = _membership_test(special)
        self.is_stop = _membership_test(stop_ids)

    def texts(self, batch: Batch, rows: Sequence[int]) -> list[str]:
        """Decode these rows. Special tokens that the model wrote stay, except its stop tokens."""
        kept = []
        for row in rows:
            ids = batch.response(row).numpy()
            is_hidden = self.is_stop(ids)
            if batch.messages:  # between turns, hide the special tokens that the template wrote
                is_sampled = batch.mask[row, : len(ids)].numpy()
                is_hidden = np.where(is_sampled, is_hidden, self.is_special(ids))
            kept.append(torch.from_numpy(ids[~is_hidden]))
        return tokens.decode(kept, self.tokenizer, keep_special=True)

    def answer(self, batch: Batch, row: int, text: str) -> str:
        """Return what the model said outside its reasoning. `text` is the row's from `texts`."""
        prompt = batch.prompts[row]
        messages = prompt.messages
        turns = [text]
        starts = [0]
        if batch.messages:  # only the assistant's turns count, as a tool could echo the answer
            replies = batch.messages[row]
            messages = messages + replies
            turns = [reply["content"] for reply in replies if reply["role"] == "assistant"]
            mask_rises = batch.mask[row].int().diff() == 1
            starts += (mask_rises.nonzero()[:, 0] + 1).tolist()
            starts += [0] * (len(turns) - len(starts))  # for turns that the mask does not show

        answers = []
        for turn, start in zip(turns, starts, strict=False):
            before = torch.cat([prompt.ids, batch.response_ids[row, :start]])
            answers.append(without_reasoning(turn, self.awaited(before, messages)))
        return self.special.sub("", "\n".join(answers))

    def awaited(self, before: Tensor, messages: Messages) -> str:
        """Return the closer of the reasoning block that is open after these ids, or ""."""
        (context,) = tokens.decode([before[-CONTEXT_TOKENS:]], self.tokenizer, keep_special=True)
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
