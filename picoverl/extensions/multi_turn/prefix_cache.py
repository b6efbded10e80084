"""What the built-in engine remembers from one turn of its conversations to the next."""

import bisect
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from picoverl.forward.packing import prompt_key


class PrefixCache:
    """Token sequences, each with what a decoder has computed for it."""

    def __init__(self) -> None:
        self.entries: list[tuple[bytes, Tensor, Any]] = []  # sorted

    def add(self, ids: Tensor, state: Any) -> None:
        bisect.insort(self.entries, (prompt_key(ids), ids, state), key=lambda entry: entry[0])

    def longest(self, ids: Tensor, can_cut: bool = True) -> tuple[int, Any]:
        """The state of the sequence that starts most like `ids`, and for how many tokens it does.

        The last token is never among those, since its logits are wanted. Keys and values can be
        cut back to a shorter sequence, and a recurrent layer's state cannot.
        """
        place = bisect.bisect(self.entries, prompt_key(ids), key=lambda entry: entry[0])
        best = (0, None)
        for _, known, state in self.entries[max(0, place - 1) : place + 1]:  # a neighbour has it
            most = min(len(known), len(ids) - 1)
            shared = int((known[:most] == ids[:most]).cumprod(0).sum())
            if shared > best[0] and (can_cut or shared == len(known)):
                best = (shared, state)
        return best

    def take(self, ids: Tensor, can_cut: bool = True) -> tuple[int, Any]:
        """As `longest`. A sequence that `ids` goes on from has served, and is dropped."""
        shared, state = self.longest(ids, can_cut)
        self.entries = [x for x in self.entries if x[2] is not state or len(x[1]) > shared]
        return shared, state

    def keep_for(self, sequences: Iterable[Tensor]) -> None:
        """Drop what none of these goes on from."""
        wanted = {id(self.longest(ids, can_cut=False)[1]) for ids in sequences if self.entries}
        self.entries = [entry for entry in self.entries if id(entry[2]) in wanted]

    def clear(self) -> None:
        self.entries.clear()
