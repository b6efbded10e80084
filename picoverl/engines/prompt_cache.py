"""The prompts' keys and values in the built-in engine: one copy each, in buckets by length.

Shapes are named in decoding.py. Here, G and R count only a bucket's own prompts and rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# Prompts are padded to the longest of their bucket. Another bucket costs another attention call,
# so it starts at a prompt below this fraction of the longest, if it saves this many tokens.
BUCKET_FRACTION = 0.75
MIN_SAVED_TOKENS = {"cpu": 4096, "cuda": 65536}


def buckets_by_length(lengths: Sequence[int], device_type: str) -> list[list[int]]:
    """Return the indices of these prompts in buckets, so that little of the cache is padding."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    width = max(lengths)
    buckets: list[list[int]] = [[]]
    for place, index in enumerate(longest_first):
        saved_tokens = (width - lengths[index]) * (len(lengths) - place)
        is_much_shorter = lengths[index] < BUCKET_FRACTION * width
        if is_much_shorter and saved_tokens >= MIN_SAVED_TOKENS[device_type]:
            width = lengths[index]
            buckets.append([])
        buckets[-1].append(index)
    return [sorted(bucket) for bucket in buckets]


class PromptBucket:
    """The cache of some prompts of similar length, and the live rows that continue them."""

    def __init__(
        self,
        indices: list[int],
        all_lengths: Sequence[int],
        all_prompt_of_row: Tensor,
        device: torch.device,
    ) -> None:
        self.places = {index: place for place, index in enumerate(indices)}
        self.lengths = [all_lengths[index] for index in indices]
        self.is_only_bucket = len(indices) == len(all_lengths)
        self.width = max(self.lengths)
        self.cache: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # [G, H, width, D], right-aligned
        is_padding = torch.arange(self.width) < self.width - torch.tensor(self.lengths)[:, None]
        self.padding_bias = torch.where(is_padding, -torch.inf, 0.0).to(device)[:, None, None]

        is_ours = torch.isin(all_prompt_of_row, torch.tensor(indices))
        place_of_row = torch.searchsorted(torch.tensor(indices), all_prompt_of_row[is_ours])
        self.rows = is_ours.nonzero()[:, 0].to(device)  # [R]; among the decoder's rows, in order
        self.place_of_row = place_of_row.to(device)

        # A row's slot is its number among the rows of its prompt: see `_times_prompt`.
        first_rows = torch.searchsorted(place_of_row, place_of_row)
        slot_of_row = torch.arange(len(place_of_row)) - first_rows
        self.slots = int(slot_of_row.max()) + 1
        self.slot_of_row = slot_of_row.to(device)
        self.slot_indices: dict[int, tuple[Tensor, Tensor]] = {}  # by the number of heads

    def allocate(self, layer: nn.Module, k: Tensor, v: Tensor) -> None:
        """Make room for a layer's keys and values, which are like these, unless there is some."""
        if layer not in self.cache:
            shape = (len(self.lengths), k.shape[1], self.width)
            self.cache[layer] = (k.new_zeros(*shape, k.shape[3]), v.new_zeros(*shape, v.shape[3]))

    def keys_and_values(self, layer: nn.Module, index: int) -> tuple[Tensor, Tensor]:
        """Return the views [H, length, D] for the prompt that has this index in the decoder."""
        place = self.places[index]
        keys, values = self.cache[layer]
        return keys[place, :, -self.lengths[place] :], values[place, :, -self.lengths[place] :]

    def rows_of(self, tensor: Tensor) -> Tensor:
        """Return this bucket's part of a tensor that has all of the decoder's rows."""
        return tensor if len(tensor) == len(self.rows) else tensor.index_select(0, self.rows)

    def times_keys(self, layer: nn.Module, q: Tensor) -> Tensor:
        keys, _ = self.cache[layer]
        return self._times_prompt(q, keys.float().mT)

    def mask_padding(self, scores: Tensor) -> None:
        """Mask the padding in place, in scores that start with those of the prompts' keys."""
        if len(self.lengths) > 1:
            scores[..., : self.width] += self.padding_bias.index_select(0, self.place_of_row)

    def times_values(self, layer: nn.Module, probs: Tensor) -> Tensor:
        _, values = self.cache[layer]
        return self._times_prompt(probs, values)

    def _times_prompt(self, per_row: Tensor, per_prompt: Tensor) -> Tensor:
        """Multiply each row of [R, H, Q, a] by its prompt's part of [G, H, a, b].

        Copying a prompt's cache for each of its rows would cost more than the product. So the
        rows are arranged as [G * H, slots * Q, a], and one batched product serves them all.
        """
        prompts, heads = per_prompt.shape[:2]
        to_slots, to_rows = self._slot_indices(heads)
        in_slots = per_row.flatten(0, 1).index_select(0, to_slots)
        in_slots = in_slots.view(prompts * heads, -1, per_row.shape[3])
        product = torch.bmm(in_slots, per_prompt.flatten(0, 1)).view(len(to_slots), -1)
        return product.index_select(0, to_rows).view(*per_row.shape[:3], -1)

    def _slot_indices(self, heads: int) -> tuple[Tensor, Tensor]:
        """Return the indices that rearrange [R * H] as [G * H * slots], and back again."""
        if heads not in self.slot_indices:
            device = self.rows.device
            matrices = self.place_of_row[:, None] * heads + torch.arange(heads, device=device)
            to_rows = (matrices * self.slots + self.slot_of_row[:, None]).flatten()
            # An empty slot gets the first row, and its result is not read.
            to_slots = to_rows.new_zeros(len(self.lengths) * heads * self.slots)
            to_slots[to_rows] = torch.arange(len(to_rows), device=device)
            self.slot_indices[heads] = (to_slots, to_rows)
        return self.slot_indices[heads]

    def keep(self, kept: Tensor) -> None:
        """Follow the decoder's rows. `kept` has the old index of each row that remains."""
        if self.is_only_bucket:  # this saves a search, and a wait for the GPU
            new_rows, ours = self.rows[: len(kept)], kept
        else:
            new_rows = torch.isin(kept, self.rows).nonzero()[:, 0]
            ours = torch.searchsorted(self.rows, kept[new_rows])
        self.rows = new_rows
        self.place_of_row = self.place_of_row[ours]
        self.slot_of_row = self.slot_of_row[ours]
        self.slot_indices = {}
