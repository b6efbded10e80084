"""The built-in engine's cache of keys and values from one turn of a conversation to the next."""

import bisect
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from picoverl.forward.packing import common_length, prompt_key


class _Entry(NamedTuple):
    key: bytes  # `ids`, in a form that sorts
    ids: Tensor
    state: Any


class PrefixCache:
    """Token sequences, each with the state that a decoder has computed for it."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []  # sorted by key

    def add(self, ids: Tensor, state: Any) -> None:
        bisect.insort(self.entries, _Entry(prompt_key(ids), ids, state), key=attrgetter("key"))

    def longest(self, ids: Tensor, can_cut: bool = True) -> tuple[int, Any]:
        """Return the length of the longest cached prefix of `ids`, and the state that holds it.

        The prefix never includes the last token, whose logits are needed. `can_cut` says whether
        part of a state is usable: that is so for keys and values, but not for a recurrent state.
        """
        place = bisect.bisect(self.entries, prompt_key(ids), key=attrgetter("key"))
        best_length, best_state = 0, None
        # In sorted order, the longest common prefix is with one of the two neighbours.
        for entry in self.entries[max(0, place - 1) : place + 1]:
            length = common_length(entry.ids, ids[:-1])
            if length > best_length and (can_cut or length == len(entry.ids)):
                best_length, best_state = length, entry.state
        return best_length, best_state

    def take(self, ids: Tensor, can_cut: bool = True) -> tuple[int, Any]:
        """Return the result of `longest`, and drop its entry if `ids` continues all of it."""
        length, state = self.longest(ids, can_cut)
        self.entries = [
            entry for entry in self.entries if entry.state is not state or len(entry.ids) > length
        ]
        return length, state

    def keep_for(self, sequences: Iterable[Tensor]) -> None:
        """Drop the entries that none of these sequences continues."""
        if not self.entries:
            return
        needed = set()
        for ids in sequences:
            _, state = self.longest(ids, can_cut=False)
            needed.add(id(state))
        self.entries = [entry for entry in self.entries if id(entry.state) in needed]
