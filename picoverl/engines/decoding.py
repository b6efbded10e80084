"""Next-token logits for the built-in engine: the key-value cache, and attention over it.

G prompts, R live rows, H key-value heads, Q query heads for each of those, D head size.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from picoverl import distributed
from picoverl.engines.prefix_cache import PrefixCache
from picoverl.forward import recurrent
from picoverl.forward.attention import AttentionOptions, PackedLayout, scale_and_cap
from picoverl.forward.head import head_logits
from picoverl.forward.packing import Segment

PREFILL_TOKENS = 8192  # prompts are run in packs of about this many tokens
FIRST_TOKENS = 128  # that the responses' cache has room for; it grows by half when it is full
CACHE_SHARE = 0.7  # of the free memory; the rest is for the scores, the logits and the prompts
_CACHE_NAMES = ("past_key_values", "cache_params")


def free_bytes() -> int:
    if not torch.cuda.is_available():
        return int(psutil.virtual_memory().available) // distributed.launched()[1]
    unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + unused


def wave_size(bytes_a_row: int, most: int) -> int:
    """As many rows as still fit if all of them run to their limit."""
    return max(1, min(most, int(CACHE_SHARE * free_bytes()) // max(1, bytes_a_row)))


class _Prefill(PackedLayout):
    """Attention over the new tokens of some prompts, which keeps each layer's keys and values."""

    def __init__(self, decoder: "SharedPromptDecoder", indices: list[int]) -> None:
        self.past = [decoder.past[index] for index in indices]
        lengths = [len(decoder.prompts[index]) - decoder.past[index][0] for index in indices]
        super().__init__([Segment(length) for length in lengths])
        self.decoder = decoder
        self.indices = indices

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        caches, outputs = self.decoder.prompt_cache_of(layer, k, v), list[Tensor]()
        has_past = any(known for known, _ in self.past)
        parts = zip(*(each.split(self.lengths, dim=2) for each in (q, k, v)), strict=True)
        for index, (known, state), (own_q, *new) in zip(
            self.indices, self.past, parts, strict=True
        ):
            own = [cache[index, None, :, -known - own_q.shape[2] :] for cache in caches]
            for side, cache in enumerate(own):
                cache[:, :, known:] = new[side]
                if known:
                    cache[0, :, :known] = state[layer][side][:, :known]
            if has_past:
                outputs += self.in_blocks(own_q, own[0], own[1], options)
        return torch.cat(outputs, dim=1) if has_past else super().attend(layer, q, k, v, options)

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        before = [tuple(state[layer]) if known else () for known, state in self.past]
        results = recurrent.in_batches(step, hidden[0].split(self.lengths), before, True)
        self.decoder.prompt_states.setdefault(layer, []).extend(state for _, state in results)
        return torch.cat([output for output, _ in results])[None]


class SharedPromptDecoder:
    """Runs each prompt once, and keeps one copy of its keys and values for all its rows.

    With a `prefixes`, it goes on from what that holds, and leaves its own finished rows there.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Tensor],
        prompt_of_row: Tensor,
        max_new_tokens: int,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.prefixes = prefixes
        self.past = _take_past(prefixes, prompts, can_cut=not recurrent.adapt(model))
        self.model = model
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens
        self.device = model.device
        self.written = 0
        self.prompt_cache: dict[nn.Module, list[Tensor]] = {}  # [G, H, width, D], right-aligned
        self.own_cache: dict[nn.Module, list[Tensor]] = {}  # [R, H, at least `written`, D]
        self.prompt_states: dict[nn.Module, list[recurrent.State]] = {}  # while prompts are run
        self.states: dict[nn.Module, recurrent.State] = {}  # of the recurrent layers; [R, ...]

        lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.width = int(lengths.max())
        self.prompt_lengths = lengths.to(self.device)
        self.prompt_of_row = prompt_of_row.to(self.device)
        # Each row has a slot beside its prompt, so one matrix product serves a prompt's rows.
        first_row = torch.searchsorted(prompt_of_row, prompt_of_row)
        slots = torch.arange(len(prompt_of_row)) - first_row
        self.slots = int(slots.max()) + 1
        self.slot_of_row = slots.to(self.device)
        self.tokens = self.slot_of_row.new_zeros(len(slots), max_new_tokens)  # [R, max_new_tokens]

    def prompt_cache_of(self, layer: nn.Module, k: Tensor, v: Tensor) -> list[Tensor]:
        if layer not in self.prompt_cache:
            shape = (len(self.prompts), k.shape[1], self.width)
            self.prompt_cache[layer] = [each.new_zeros(*shape, each.shape[3]) for each in (k, v)]
        return self.prompt_cache[layer]

    def start(self) -> Tensor:
        """The logits of each row's first token."""
        last_hidden = []
        new = [torch.arange(n, len(x)) for x, (n, _) in zip(self.prompts, self.past, strict=True)]
        for indices in torch.arange(len(new)).split(-(-PREFILL_TOKENS // max(map(len, new)))):
            prompts = [self.prompts[index][new[index]] for index in indices]
            positions = torch.cat([new[index] for index in indices])
            layout = _Prefill(self, indices.tolist())
            hidden = self._run(torch.cat(prompts)[None], positions[None], layout)
            last_hidden.append(hidden[0, torch.tensor(layout.lengths).cumsum(0) - 1])
        self.past = []
        while self.prompt_states:
            layer, states = self.prompt_states.popitem()
            self.states[layer] = tuple(x[self.prompt_of_row] for x in recurrent.joined(states))
        return head_logits(self.model, torch.cat(last_hidden))[self.prompt_of_row]

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each live row, and return the logits of the next."""
        positions = self.prompt_lengths[self.prompt_of_row] + self.written
        self.tokens[:, self.written] = tokens
        self.written += 1
        columns = torch.arange(self.width + self.written, device=self.device)
        padding = self.width - self.prompt_lengths[self.prompt_of_row]
        self.is_padding = (columns < padding[:, None])[:, None, None]
        return head_logits(self.model, self._run(tokens[:, None], positions[:, None], self)[:, 0])

    def keep(self, is_live: Tensor) -> Tensor:
        """Drop the finished rows. Returns the old index of each row that remains.

        Live rows from the end fill the gaps, so that little of the cache has to move.
        """
        if self.prefixes is not None:
            for row in (~is_live).nonzero()[:, 0].tolist():
                self.prefixes.add(*self._computed(row))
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
        self.tokens = self.tokens[order]
        for layer, state in self.states.items():
            for tensor in state:
                tensor[gaps] = tensor[movers]
            self.states[layer] = tuple(tensor[:count] for tensor in state)
        return order

    def _computed(self, row: int) -> tuple[Tensor, dict[nn.Module, list[Tensor]]]:
        """A row's tokens so far, and each layer's keys and values for them, or its state."""
        index = int(self.prompt_of_row[row])
        prompt = self.prompts[index]
        state = {layer: [x[row, None].clone() for x in own] for layer, own in self.states.items()}
        for layer, caches in self.prompt_cache.items():
            state[layer] = [cache[index, :, -len(prompt) :] for cache in caches]
            for side, own in enumerate(self.own_cache.get(layer, ())):
                state[layer][side] = torch.cat([state[layer][side], own[row, :, : self.written]], 1)
        return torch.cat([prompt, self.tokens[row, : self.written].cpu()]), state

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        rows, heads = k.shape[:2]
        if layer not in self.own_cache:
            shape = (rows, heads, min(FIRST_TOKENS, self.max_new_tokens))
            self.own_cache[layer] = [each.new_empty(*shape, each.shape[3]) for each in (k, v)]
        if (room := self.own_cache[layer][0].shape[2]) < self.written:
            more = min(room // 2 + 1, self.max_new_tokens - room)
            self.own_cache[layer] = [F.pad(x, (0, 0, 0, more)) for x in self.own_cache[layer]]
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
        shares = scores.softmax(-1)
        if options.sinks is not None:  # what a sink takes, the keys lose
            shares *= (scores.logsumexp(-1) - options.sinks.view(heads, -1)).sigmoid()[..., None]
        on_prompt, on_own = shares.to(v.dtype).split([self.width, self.written], -1)
        output = self._times_prompt(on_prompt, prompt_v) + on_own @ own_v
        return output.reshape(rows, 1, -1, v.shape[3])

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        output, self.states[layer] = step(hidden, self.states[layer])
        return output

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
    """The same for any model at all, and far slower: each row alone, on the model's own cache."""

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Tensor],
        prompt_of_row: Tensor,
        max_new_tokens: int,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.model, self.prefixes = model, prefixes
        self.prompts, self.prompt_of_row = prompts, prompt_of_row.tolist()
        self.rows: list[_Row] = []

    def start(self) -> Tensor:
        rows = []
        pasts = _take_past(self.prefixes, self.prompts, can_cut=False)
        for prompt, (known, past) in zip(self.prompts, pasts, strict=True):
            if not (known and past.cache):
                rows.append(self._extend(_Row(prompt[:0]), prompt))
                continue
            rows.append(copy.deepcopy(past))
            for token in prompt[known:, None]:  # a recurrent layer may resume only for one
                rows[-1] = self._extend(rows[-1], token)
        self.rows = [copy.deepcopy(rows[index]) for index in self.prompt_of_row]
        return torch.stack([row.logits for row in self.rows])

    def advance(self, tokens: Tensor) -> Tensor:
        self.rows = list(map(self._extend, self.rows, tokens.cpu()[:, None]))
        return torch.stack([row.logits for row in self.rows])

    def keep(self, is_live: Tensor) -> Tensor:
        if self.prefixes is not None:
            for index in (~is_live).nonzero()[:, 0]:
                self.prefixes.add(self.rows[index].ids, self.rows[index])
        order = is_live.nonzero()[:, 0]
        self.rows = [self.rows[index] for index in order]
        return order

    def _extend(self, row: "_Row", new: Tensor) -> "_Row":
        """A model that gives no cache runs the row from its start."""
        ids = torch.cat([row.ids, new])
        given = (new if row.cache else ids)[None].to(self.model.device)
        output = self.model(input_ids=given, use_cache=True, **row.cache or {})
        cache = {name: x for name in _CACHE_NAMES if (x := output.get(name)) is not None}
        return _Row(ids, cache, output.logits[0, -1].to(torch.float32, copy=True))


class _Row(NamedTuple):
    ids: Tensor
    cache: dict[str, Any] | None = None  # as the model's keyword argument
    logits: Any = None


def _take_past(
    prefixes: PrefixCache | None, prompts: Sequence[Tensor], can_cut: bool
) -> list[tuple[int, Any]]:
    return [(0, None) if prefixes is None else prefixes.take(ids, can_cut) for ids in prompts]
