"""Responses as text: all that the model wrote, and the part of it that is no reasoning."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from picoverl.prompts import reasoning, tokens
from picoverl.protocols import Batch, Messages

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
        return reasoning.awaited_after(context, messages, self.special)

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
            said.append(reasoning.removed(turn, self.awaited(before, messages)))
        return self.special.sub("", "\n".join(said))
