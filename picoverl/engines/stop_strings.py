"""rollout.stop. An engine may look for the strings now and then; `cut` finds the very token."""

import bisect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class StopStrings:
    def __init__(self, texts: Sequence[str], tokenizer: Any) -> None:
        self.texts, self.tokenizer = texts, tokenizer
        if texts:
            self.size = len(tokenizer)
            self.reach = 1 + max(len(text.encode()) for text in texts)  # in tokens
            # Some tokenizers drop the space at the start of a text, so there is no start.
            self.lead = tokenizer("a", add_special_tokens=False)["input_ids"]
            self.lead_length = len(tokenizer.decode(self.lead))

    def _are_in(self, ids: Sequence[int]) -> bool:
        known = [each for each in ids if each < self.size]
        text = self.tokenizer.decode(self.lead + known)[self.lead_length :]
        return any(each in text for each in self.texts)

    def are_in_the_last(self, count: int, ids: Sequence[int]) -> bool:
        return self._are_in(ids[-count - self.reach :])

    def end_each_of(self, ids: Tensor, rows: Tensor, length: int) -> Tensor | bool:
        """For these rows of a matrix, whether the last of their `length` tokens completes one."""
        if not self.texts:
            return False
        tails = ids[rows, max(0, length - self.reach) : length].tolist()
        return torch.tensor(list(map(self._are_in, tails)), device=ids.device)

    def cut(self, response: Any, conversation: Any) -> Any:
        """Up to the token that completes one, with the tokens of its turn that came before it."""
        if not self.texts:
            return response
        earlier = conversation.ids[-1][-self.reach :].tolist() if conversation.begun else []
        ids = response.ids.tolist()

        def is_complete(count: int) -> bool:
            return self._are_in(earlier + ids[:count])

        if not is_complete(len(ids)):
            return response
        end = bisect.bisect(range(len(ids)), False, lo=1, key=is_complete)
        kept = {"ids": response.ids[:end], "log_probs": response.log_probs[:end]}
        return response._replace(**kept, truncated=False)
