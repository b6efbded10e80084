"""Next-token logits for the built-in engine: the key-value cache, and attention over it.

G prompts, R live rows, H key-value heads, Q query heads for each of those, D head size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from picoverl.forward.attention import AttentionOptions, PackedLayout, scale_and_cap
from picoverl.forward.head import head_logits
from picoverl.forward.packing import Segment

PREFILL_TOKENS = 8192  # prompts are run in packs of about this many tokens


class _Prefill(PackedLayout):
    """Ordinary attention over whole prompts, which keeps each layer's keys and values."""

    def __init__(self, decoder: "SharedPromptDecoder", indices: list[int]) -> None:
        super().__init__([Segment(len(decoder.prompts[index])) for index in indices])
        self.decoder = decoder
        self.indices = indices

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        for new, cache in zip((k, v), self.decoder.prompt_cache_of(layer, k, v), strict=True):
            for index, part in zip(self.indices, new[0].split(self.lengths, dim=1), strict=True):
                cache[index, :, -part.shape[1] :] = part
        return super().attend(layer, q, k, v, options)


class SharedPromptDecoder:
    """Runs each prompt once, and keeps one copy of its keys and values for all its rows."""

    def __init__(
        self, model: Any, prompts: Sequence[Tensor], prompt_of_row: Tensor, max_new_tokens: int
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens
        self.device = model.device
        self.written = 0
        self.prompt_cache: dict[nn.Module, list[Tensor]] = {}  # [G, H, width, D], right-aligned
        self.own_cache: dict[nn.Module, list[Tensor]] = {}  # [R, H, max_new_tokens, D]

        lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.width = int(lengths.max())
        self.prompt_lengths = lengths.to(self.device)
        self.prompt_of_row = prompt_of_row.to(self.device)
        # Each row has a slot beside its prompt, so one matrix product serves a prompt's rows.
        first_row = torch.searchsorted(prompt_of_row, prompt_of_row)
        slots = torch.arange(len(prompt_of_row)) - first_row
        self.slots = int(slots.max()) + 1
        self.slot_of_row = slots.to(self.device)

    def prompt_cache_of(self, layer: nn.Module, k: Tensor, v: Tensor) -> list[Tensor]:
        if layer not in self.prompt_cache:
            shape = (len(self.prompts), k.shape[1], self.width)
            self.prompt_cache[layer] = [each.new_zeros(*shape, each.shape[3]) for each in (k, v)]
        return self.prompt_cache[layer]

    def start(self) -> Tensor:
        """The logits of each row's first token."""
        last_hidden = []
        for indices in torch.arange(len(self.prompts)).split(-(-PREFILL_TOKENS // self.width)):
            prompts = [self.prompts[index] for index in indices]
            positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
            layout = _Prefill(self, indices.tolist())
            hidden = self._run(torch.cat(prompts)[None], positions[None], layout)
            last_hidden.append(hidden[0, torch.tensor(layout.lengths).cumsum(0) - 1])
        return head_logits(self.model, torch.cat(last_hidden))[self.prompt_of_row]

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each live row, and return the logits of the next."""
        positions = self.prompt_lengths[self.prompt_of_row] + self.written
        self.written += 1
        columns = torch.arange(self.width + self.written, device=self.device)
        padding = self.width - self.prompt_lengths[self.prompt_of_row]
        self.is_padding = (columns < padding[:, None])[:, None, None]
        return head_logits(self.model, self._run(tokens[:, None], positions[:, None], self)[:, 0])

    def keep(self, is_live: Tensor) -> Tensor:
        """Drop the finished rows. Returns the old index of each row that remains.

        Live rows from the end fill the gaps, so that little of the cache has to move.
        """
        count = int(is_live.sum())
        gaps = (~is_live[:count]).nonzero()[:, 0]
        movers = is_live[count:].nonzero()[:, 0] + count
        for caches in self.own_cache.values():
            for index, cache in enumerate(caches):
                cache[gaps, :, : self.written] = cache[movers, :, : self.written]
                caches[index] = cache[:count]
        order = torch.arange(count, device=self.device)
        order[gaps] = movers
        self.prompt_of_row, self.slot_of_row = self.prompt_of_row[order], self.slot_of_row[order]
        return order

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        rows, heads = k.shape[:2]
        if layer not in self.own_cache:
            shape = (rows, heads, self.max_new_tokens)
            self.own_cache[layer] = [each.new_empty(*shape, each.shape[3]) for each in (k, v)]
        own_k, own_v = (cache[:, :, : self.written] for cache in self.own_cache[layer])
        own_k[:, :, -1:], own_v[:, :, -1:] = k, v
        prompt_k, prompt_v = self.prompt_cache[layer]

        # In float32, as fused kernels do: a bfloat16 score is too coarse to exponentiate.
        q = q.reshape(rows, heads, -1, q.shape[3]).float()  # [R, H, Q, D]
        scores = torch.cat([self._times_prompt(q, prompt_k.float().mT), q @ own_k.float().mT], -1)
        scores = scale_and_cap(scores, q.shape[3], options).masked_fill_(
            self.is_padding, -torch.inf
        )
        if options.window:
            scores[..., : -options.window] = -torch.inf
        on_prompt, on_own = scores.softmax(-1).to(v.dtype).split([self.width, self.written], -1)
        output = self._times_prompt(on_prompt, prompt_v) + on_own @ own_v
        return output.reshape(rows, 1, -1, v.shape[3])

    def _times_prompt(self, left: Tensor, per_prompt: Tensor) -> Tensor:
        """[R, H, Q, a] times each row's own [H, a, b] out of [G, H, a, b], without copying it."""
        prompts, heads = per_prompt.shape[:2]
        slotted = left.new_zeros(prompts, heads, self.slots, *left.shape[2:])
        slotted[self.prompt_of_row, :, self.slot_of_row] = left
        product = (slotted.flatten(2, 3) @ per_prompt).view(
            prompts, heads, self.slots, left.shape[2], -1
        )
        return product[self.prompt_of_row, :, self.slot_of_row]

    def _run(self, ids: Tensor, positions: Tensor, layout: Any) -> Tensor:
        hidden: Tensor = self.model.base_model(
            input_ids=ids.to(self.device),
            position_ids=positions.to(self.device),
            use_cache=False,
            layout=layout,
        ).last_hidden_state
        return hidden


class PlainDecoder:
    """The same for any model at all, and far slower: each row alone, and from its start."""

    def __init__(
        self, model: Any, prompts: Sequence[Tensor], prompt_of_row: Tensor, max_new_tokens: int
    ) -> None:
        self.model = model
        self.rows = [prompts[index].to(model.device) for index in prompt_of_row]

    def start(self) -> Tensor:
        outputs = (self.model(input_ids=row[None], use_cache=False) for row in self.rows)
        return torch.stack([output.logits[0, -1].clone() for output in outputs]).float()

    def advance(self, tokens: Tensor) -> Tensor:
        self.rows = [torch.cat(pair) for pair in zip(self.rows, tokens[:, None], strict=True)]
        return self.start()

    def keep(self, is_live: Tensor) -> Tensor:
        order = is_live.nonzero()[:, 0]
        self.rows = [self.rows[index] for index in order]
        return order
