"""Responses as text: all that the model wrote, and the part of it that is no reasoning."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from picoverl.prompts import responses
from picoverl.prompts import tokens
from picoverl.prompts.tokens import Messages

import re

from picoverl.prompts.tokens import Messages
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Batch

CLOSERS = {  # by their openers
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
# A closer without an opener ends a block that the prompt opened. <|end|> ends other things too.
MARK = re.compile("|".join(map(re.escape, sorted({*CLOSERS, *CLOSERS.values()} - {"<|end|>"}))))
_HEADER = re.compile(r"(<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def after(text: str, position: int, closer: str) -> int:
    """Where the text goes on after the block. One that never closes takes all the rest."""
    end = text.find(closer, position)
    return len(text) if end < 0 else end + len(closer)


def removed(text: str, awaited: str = "") -> str:
    """`awaited` is the closer of a block that is open at the start."""
    kept: list[str] = []
    position = after(text, 0, awaited)
    while mark := MARK.search(text, position):
        kept = [*kept, text[position : mark.start()]] if mark[0] in CLOSERS else []
        position = after(text, mark.end(), CLOSERS.get(mark[0], ""))
    return _HEADER.sub("", "\n".join(filter(None, [*kept, text[position:]])))


def awaited_after(context: str, messages: Messages, special: re.Pattern[str]) -> str:
    """The closer of the block that the end of this rendered conversation leaves open, or ""."""
    marks = list(MARK.finditer(context))
    if not marks or marks[-1][0] not in CLOSERS:
        return ""
    opener, rest = marks[-1][0], context[marks[-1].end() :]
    # An instruction may only speak of the opener. Then the rest of its message follows.
    others = [str(m.get("content")) for m in messages if m["role"] != "assistant"]
    endings = tuple(text.rpartition(opener)[2].rstrip() for text in others if opener in text)
    is_quoted = rest.strip() and (special.search(rest) or rest.startswith(endings))
    return "" if is_quoted or CLOSERS[opener] in rest else CLOSERS[opener]



CONTEXT = 128  # tokens before a turn, in which a template may have opened a reasoning block


def _member_of(ids: Collection[int]) -> Callable[[np.ndarray], np.ndarray]:
    """By a table, which is many times quicker than `isin` for each of thousands of rows."""
    table = np.zeros(max(ids, default=0) + 2, dtype=bool)
    table[list(ids)] = True
    return functools.partial(table.take, mode="clip")


class Reader:
    """`stop_ids` default to the tokenizer's eos, and to the special token that ends a response."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int] | None = None) -> None:
        self.tokenizer, self.knows_stops = tokenizer, stop_ids is not None
        special = {i: x.content for i, x in tokenizer.added_tokens_decoder.items() if x.special}
        self.special = re.compile("|".join(map(re.escape, special.values())) or "(?!)")
        self.is_special = _member_of(special)
        self.is_stop = _member_of({*(stop_ids or [tokenizer.eos_token_id])} - {None})

    def texts(self, batch: Batch, rows: Sequence[int]) -> list[str]:
        """With the model's special tokens, but not its stop tokens nor the template's markers."""
        kept = []
        for row in rows:
            ids = batch.response(row).numpy()
            is_hidden = self.is_stop(ids)
            if not (self.knows_stops or batch.truncated[row]):
                is_hidden[-1:] |= self.is_special(ids[-1:])
            if batch.messages:
                is_own = batch.mask[row, : len(ids)].numpy()
                is_hidden = np.where(is_own, is_hidden, self.is_special(ids))
            kept.append(torch.from_numpy(ids[~is_hidden]))
        return tokens.decode(kept, self.tokenizer, keep_special=True)

    def awaited(self, before: Tensor, messages: Messages) -> str:
        """The closer of the reasoning block that is open after these ids, or ""."""
        (context,) = tokens.decode([before[-CONTEXT:]], self.tokenizer, keep_special=True)
        return responses.awaited_after(context, messages, self.special)

    def answer(self, batch: Batch, row: int, text: str) -> str:
        """What the model said outside its reasoning, as plain text. `text` is from `texts`."""
        prompt, turns, starts = batch.prompts[row], [text], [0]
        messages = prompt.messages
        if batch.messages:  # a tool that echoes the answer earns nothing
            messages = messages + batch.messages[row]
            turns = [m["content"] for m in batch.messages[row] if m["role"] == "assistant"]
            starts += (1 + (batch.mask[row].int().diff() == 1).nonzero()[:, 0]).tolist()
        said = []
        for turn, start in zip(turns, itertools.chain(starts, itertools.repeat(0)), strict=False):
            before = torch.cat([prompt.ids, batch.response_ids[row, :start]])
            said.append(responses.removed(turn, self.awaited(before, messages)))
        return self.special.sub("", "\n".join(said))
