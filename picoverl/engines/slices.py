"""Lets the built-in engine come back to the turn loop in the midst of long responses.

Otherwise a conversation whose tool has answered would wait for the longest response of the others.
"""

from collections.abc import Callable
from typing import Any

import torch

from picoverl import distributed

TOKENS = 128  # that are decoded at a time


class Slices:
    def __init__(self) -> None:
        self.begun: dict[int, Any] = {}  # the unfinished responses, by their requests' seeds
        self.generators: dict[int, torch.Generator] = {}

    def generator(self, seed: int) -> torch.Generator:
        """It goes on where it was, so that the cuts change no sample."""
        return self.generators.get(seed) or distributed.generator(seed)

    def complete(
        self, requests: list[Any], complete: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        """A response to each request, or None if it must be asked for again."""
        responses = []
        for request in requests:
            self.generators[request.seed] = self.generator(request.seed)
        for request, new in zip(requests, complete(list(map(self._rest, requests))), strict=True):
            is_cut = new.truncated and len(new.ids) == TOKENS
            if old := self.begun.pop(request.seed, None):
                ids, log_probs = (torch.cat(pair) for pair in zip(old[:2], new[:2], strict=True))
                new = new._replace(ids=ids, log_probs=log_probs)
            if is_cut and len(new.ids) < request.max_tokens:
                self.begun[request.seed], new = new, None
            responses.append(new)
        self.generators = {seed: self.generators[seed] for seed in self.begun}
        return responses

    def _rest(self, request: Any) -> Any:
        ids = self.begun[request.seed].ids if request.seed in self.begun else request.prompt_ids[:0]
        room = min(TOKENS, request.max_tokens - len(ids))
        return request._replace(prompt_ids=torch.cat([request.prompt_ids, ids]), max_tokens=room)
