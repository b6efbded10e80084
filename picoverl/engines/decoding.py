"""Next-token logits for the built-in engine: the key-value cache, and attention over it.

G prompts, R live rows, H key-value heads, Q query heads for each of those, D head size.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from picoverl import distributed
from picoverl.extensions.multi_turn.prefix_cache import PrefixCache
from picoverl.forward import recurrent
from picoverl.extensions import routing_replay
from picoverl.forward.attention import AttentionOptions, PackedLayout, scale_and_cap
from picoverl.forward.head import head_logits
from picoverl.forward.packing import Row, common_length
from picoverl.extensions.media import store

PREFILL_TOKENS = 8192  # prompts are run in packs of about this many tokens
FIRST_TOKENS = 128  # that the responses' cache has room for; it grows by half when it is full
CACHE_SHARE = 0.7  # of the free memory; the rest is for the scores, the logits and the prompts
_CACHE_NAMES = ("past_key_values", "cache_params")


def free_bytes() -> int:
    if not torch.cuda.is_available():
        return int(psutil.virtual_memory().available) // distributed.launched()[1]
    unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + unused


def rows_that_fit(bytes_a_row: int, most: int) -> int:
    """As many rows as still fit if all of them run to their limit."""
    return max(1, min(most, int(CACHE_SHARE * free_bytes()) // max(1, bytes_a_row)))


class _Prefill(PackedLayout):
    """Attention over the new tokens of some prompts, which keeps each layer's keys and values.

    Either all of them go on from a past, or none does and they share what they start with.
    """

    def __init__(self, decoder: "SharedPromptDecoder", indices: list[int]) -> None:
        self.decoder, self.indices = decoder, indices
        self.past = [decoder.past[index] for index in indices]
        self.prompts = [decoder.prompts[index] for index in indices]
        self.has_past = bool(self.past[0][0])
        self.row = Row([] if self.has_past else self.prompts)
        for prompt, (known, _) in (
            zip(self.prompts, self.past, strict=True) if self.has_past else ()
        ):
            self.row.last.append(self.row.add(prompt[known:], known, None))
        super().__init__(self.row.segments)
        self.places = [each.to(decoder.device) for each in self.row.places()]

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        caches, outputs = self.decoder.prompt_cache_of(layer, k, v), list[Tensor]()
        for index, (known, state), places in zip(self.indices, self.past, self.places, strict=True):
            own = [cache[index, None, :, -known - len(places) :] for cache in caches]
            for side, (cache, new) in enumerate(zip(own, (k, v), strict=True)):
                cache[:, :, known:] = new.index_select(2, places)
                if known:
                    cache[0, :, :known] = state[layer][side][:, :known]
            if known:
                outputs += self.in_blocks(q.index_select(2, places), own[0], own[1], options)
        return torch.cat(outputs, 1) if self.has_past else super().attend(layer, q, k, v, options)

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        first = {i: tuple(state[layer]) for i, (known, state) in enumerate(self.past) if known}
        output, states = self.recur_from(first, step, hidden, kept=self.row.last)
        for index, last in zip(self.indices, self.row.last, strict=True):
            self.decoder.prompt_states.setdefault(layer, {})[index] = states[last or 0]
        return output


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
        self.prompt_states: dict[nn.Module, dict[int, recurrent.State]] = {}  # of each prompt
        self.states: dict[nn.Module, recurrent.State] = {}  # of the recurrent layers; [R, ...]

        lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.width = int(lengths.max())
        self.prompt_lengths = lengths.to(self.device)
        self.first_positions = self.prompt_lengths.clone()  # of the responses
        is_padding = torch.arange(self.width) < self.width - lengths[:, None]
        self.padding = torch.where(is_padding, -torch.inf, 0.0).to(self.device)[:, None, None]
        self.shuffles: dict[int, tuple[Tensor, Tensor]] = {}  # see `_times_prompt`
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
        last_hidden: dict[int, Tensor] = {}
        for indices in self._packs():
            layout = _Prefill(self, indices)
            hidden = self._prefill(layout)[0]
            ends = torch.stack([places[-1] for places in layout.places])
            last_hidden.update(zip(indices, hidden[ends], strict=True))
        self.past, order = [], range(len(self.prompts))
        while self.prompt_states:
            layer, states = self.prompt_states.popitem()
            joined = recurrent.joined([states[index] for index in order])
            self.states[layer] = tuple(x[self.prompt_of_row] for x in joined)
        hidden = torch.stack([last_hidden[index] for index in order])
        return head_logits(self.model, hidden)[self.prompt_of_row]

    def _packs(self) -> Iterator[list[int]]:
        """The prompts that are run together."""
        for has_past in (False, True):
            pack, tokens = list[int](), 0
            for index, (prompt, (known, _)) in enumerate(zip(self.prompts, self.past, strict=True)):
                if bool(known) != has_past:
                    continue
                if tokens >= PREFILL_TOKENS:
                    yield pack
                    pack, tokens = [], 0
                shared = common_length(prompt, self.prompts[pack[-1]]) if pack else 0
                pack, tokens = [*pack, index], tokens + len(prompt) - (known or shared)
            yield from [pack] if pack else []

    def _prefill(self, layout: _Prefill) -> Tensor:
        ids, positions = layout.row.ids(), layout.row.positions()
        if not any(map(store.has_media, layout.prompts)):
            return self._run(ids[None], positions[None], layout)
        from picoverl.extensions.media import inputs

        sequences = map(inputs.Sequence, layout.prompts, layout.row.places())
        arguments, layout.pictures = inputs.for_row(self.model, ids, positions, sequences)
        for index, prompt in zip(layout.indices, layout.prompts, strict=True):
            self.first_positions[index] += inputs.shift_of(self.model, prompt)
        hidden: Tensor = self.model.get_decoder()(**arguments, use_cache=False, layout=layout)[0]
        return hidden

    def advance(self, tokens: Tensor) -> Tensor:
        """Append a token to each live row, and return the logits of the next."""
        positions = self.first_positions[self.prompt_of_row] + self.written
        self.tokens[:, self.written] = tokens
        self.written += 1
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
        self.tokens, self.shuffles = self.tokens[order], {}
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
        q = q * (q.shape[3] ** -0.5 if options.scale is None else options.scale)
        scores = torch.cat([self._times_prompt(q, prompt_k.float().mT), q @ own_k.float().mT], -1)
        if options.softcap:
            scores = scale_and_cap(scores, q.shape[3], options._replace(scale=1.0))
        if len(self.prompts) > 1:
            scores[..., : self.width] += self.padding.index_select(0, self.prompt_of_row)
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
        if heads not in self.shuffles:
            own = self.prompt_of_row[:, None] * heads + torch.arange(heads, device=self.device)
            back = (own * self.slots + self.slot_of_row[:, None]).flatten()
            there = back.new_zeros(prompts * heads * self.slots)  # an empty slot takes any row
            there[back] = torch.arange(len(back), device=self.device)
            self.shuffles[heads] = (there, back)
        there, back = self.shuffles[heads]
        slotted = left.flatten(0, 1).index_select(0, there).view(prompts * heads, -1, left.shape[3])
        product = torch.bmm(slotted, per_prompt.flatten(0, 1)).view(len(there), -1)
        return product.index_select(0, back).view(*left.shape[:3], -1)

    def _run(self, ids: Tensor, positions: Tensor, layout: Any) -> Tensor:
        hidden: Tensor = self.model.base_model(
            input_ids=ids.to(self.device),
            position_ids=positions.to(self.device),
            use_cache=False,
            layout=layout,
        ).last_hidden_state
        return hidden


class RoutedDecoder(SharedPromptDecoder):
    """It also reports the experts that each token was sent to, for routing replay."""

    def start(self) -> Tensor:
        if not hasattr(self.model, "chosen"):
            self.model.chosen = chosen = list[Tensor]()
            routing_replay.intercept(self.model, lambda _, own: chosen.append(own) or own)  # type: ignore[func-returns-value]
        self.prompt_routes: dict[int, Tensor] = {}
        self.routes: list[list[Tensor]] = [[] for _ in self.prompt_of_row]
        return super().start()

    def _chosen(self) -> Tensor:
        chosen = torch.stack(self.model.chosen, 1).cpu()
        self.model.chosen.clear()
        return chosen

    def _prefill(self, layout: _Prefill) -> Tensor:
        hidden, chosen = super()._prefill(layout), self._chosen()
        self.prompt_routes.update(
            zip(layout.indices, (chosen[x] for x in layout.row.places()), strict=True)
        )
        return hidden

    def advance(self, tokens: Tensor) -> Tensor:
        logits = super().advance(tokens)
        for own, new in zip(self.routes, self._chosen().split(1), strict=True):
            own.append(new)
        return logits

    def keep(self, is_live: Tensor) -> Tensor:
        for row in (~is_live).nonzero()[:, 0].tolist():
            index, fed = int(self.prompt_of_row[row]), self.tokens[row, : self.written].cpu()
            routes = torch.cat([self.prompt_routes[index], *self.routes[row]])
            routing_replay.reported.update(routing_replay.entries(self.prompts[index], fed, routes))
        order = super().keep(is_live)
        self.routes = [self.routes[row] for row in order.tolist()]
        return order


class UnpackedDecoder:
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
    """A past is of no use if it ends before the prompt's media do."""
    found = [(0, None) if prefixes is None else prefixes.take(ids, can_cut) for ids in prompts]
    pairs = zip(prompts, found, strict=True)
    return [(0, None) if store.has_media(ids[past[0] :]) else past for ids, past in pairs]
