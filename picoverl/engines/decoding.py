"""The built-in engine's decoders, which hold the KV cache and return the next token's logits.

A decoder is made for some rows, each with a prompt, and has three methods:
    start()          run the prompts, and return the logits of each row's first token
    advance(tokens)  append a token to each live row, and return the logits of the next
    keep(is_live)    drop the finished rows, and return the old index of each row that remains

With a prefix cache, a decoder continues from what the cache holds, and adds its finished rows.

Shapes: G distinct prompts, R live rows, H KV heads, Q query heads per KV head, D head size.
"""

import copy
import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from picoverl import distributed
from picoverl.engines.prompt_cache import PromptBucket, buckets_by_length
from picoverl.errors import notice
from picoverl.forward import recurrent
from picoverl.forward.attention import AttentionOptions, PackedLayout, scale_and_cap
from picoverl.forward.head import head_logits
from picoverl.forward.model import differs_from_own_pass
from picoverl.forward.packing import Row, common_length
from picoverl.prompts.media_columns import has_media

if TYPE_CHECKING:
    from picoverl.extensions.multi_turn.prefix_cache import PrefixCache

PREFILL_TOKENS = 8192  # prompts are run in packs of about this many tokens
FIRST_TOKENS = 128  # the initial length of the responses' cache; it grows by half when it is full
CACHE_SHARE = 0.7  # of the free memory; the rest is for attention scores, logits and the prefill


def free_bytes() -> int:
    """Return the memory that this rank can still allocate on its device."""
    if not distributed.has_gpu():
        _, ranks_on_machine = distributed.launched()
        return int(psutil.virtual_memory().available) // ranks_on_machine
    return distributed.free_gpu_bytes()


def rows_that_fit(bytes_per_row: int, limit: int) -> int:
    """Return how many rows to decode together, so that they fit even if all reach full length."""
    rows = int(CACHE_SHARE * free_bytes()) // max(1, bytes_per_row)
    return max(1, min(limit, rows))


def distinct_prompts(prompts_per_row: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Merge equal neighbours. Return the prompts that remain, and each row's index among them."""
    prompts: list[Tensor] = []
    prompt_of_row = []
    for prompt in prompts_per_row:
        if not prompts or not torch.equal(prompt, prompts[-1]):
            prompts.append(prompt)
        prompt_of_row.append(len(prompts) - 1)
    return prompts, torch.tensor(prompt_of_row)


class Past(NamedTuple):
    """The start of a prompt that an earlier decoder has computed."""

    length: int = 0
    state: Any = None  # in the form that this kind of decoder stores


def take_past(prefix_cache: "PrefixCache | None", prompt: Tensor, can_cut: bool) -> Past:
    if prefix_cache is None:
        return Past()
    past = Past(*prefix_cache.take(prompt, can_cut))
    if has_media(prompt[past.length :]):  # media can only be run from the prompt's start
        return Past()
    return past


class SharedPromptDecoder:
    """Runs each prompt once, and keeps one copy of its keys and values for all of its rows.

    While decoding, it is the model's `attention.Layout`: the layers call `attend` and `recur`.
    """

    def __init__(
        self,
        model: Any,
        prompts_per_row: Sequence[Tensor],
        max_new_tokens: int,
        prefix_cache: "PrefixCache | None" = None,
    ) -> None:
        self.model = model
        self.device = model.device
        self.max_new_tokens = max_new_tokens
        self.prefix_cache = prefix_cache
        self.prompts, prompt_of_row = distinct_prompts(prompts_per_row)
        self.prompt_of_row = prompt_of_row.to(self.device)
        can_cut = not recurrent.adapt(model)
        self.pasts = [take_past(prefix_cache, prompt, can_cut) for prompt in self.prompts]

        # Each attention layer has keys and values for the prompts, in buckets, and for the rows.
        lengths = [len(prompt) for prompt in self.prompts]
        self.buckets = []
        for indices in buckets_by_length(lengths, self.device.type):
            self.buckets.append(PromptBucket(indices, lengths, prompt_of_row, self.device))
        self.response_cache: dict[nn.Module, list[Tensor]] = {}  # [R, H, at least `written`, D]
        # Each recurrent layer has a state per prompt during the prefill, and then one per row.
        self.prompt_states: dict[nn.Module, dict[int, recurrent.State]] = {}
        self.states: dict[nn.Module, recurrent.State] = {}  # [R, ...]

        self.written = 0  # tokens appended to each row so far
        self.tokens = self.prompt_of_row.new_zeros(len(prompt_of_row), max_new_tokens)
        self.first_positions = torch.tensor(lengths, device=self.device)  # [G]; of the responses

    # The prefill

    def start(self) -> Tensor:
        last_hidden: dict[int, Tensor] = {}
        for indices in self._packs():
            layout = PrefillLayout(self, indices)
            hidden = self.prefill(layout)[0]
            ends = torch.stack([places[-1] for places in layout.places])
            last_hidden.update(zip(indices, hidden[ends], strict=True))
        self.pasts = []  # they have been copied into the caches

        order = range(len(self.prompts))
        while self.prompt_states:  # a layer at a time, so that only one is ever held twice
            layer, states = self.prompt_states.popitem()
            per_prompt = recurrent.joined([states[index] for index in order])
            self.states[layer] = tuple(tensor[self.prompt_of_row] for tensor in per_prompt)
        hidden = torch.stack([last_hidden[index] for index in order])
        return head_logits(self.model, hidden)[self.prompt_of_row]

    def _packs(self) -> Iterator[list[int]]:
        """Yield the indices of prompts to run together: all with a past, or all without."""
        for has_past in (False, True):
            pack: list[int] = []
            tokens = 0
            for index, prompt in enumerate(self.prompts):
                skipped = self.pasts[index].length
                if bool(skipped) != has_past:
                    continue
                if tokens >= PREFILL_TOKENS:
                    yield pack
                    pack, tokens = [], 0
                if pack and not has_past:
                    skipped = common_length(prompt, self.prompts[pack[-1]])
                pack.append(index)
                tokens += len(prompt) - skipped
            if pack:
                yield pack

    def prefill(self, layout: "PrefillLayout") -> Tensor:
        """Run a pack of prompts, and return its last hidden states."""
        ids, positions = layout.row.ids(), layout.row.positions()
        if not any(map(has_media, layout.prompts)):
            return self._run(ids[None], positions[None], layout)
        from picoverl.extensions.media import inputs

        sequences = map(inputs.Sequence, layout.prompts, layout.row.places())
        arguments, layout.image_numbers = inputs.for_row(self.model, ids, positions, sequences)
        for index, prompt in zip(layout.indices, layout.prompts, strict=True):
            self.first_positions[index] += inputs.shift_of(self.model, prompt)
        hidden: Tensor = self.model.get_decoder()(**arguments, use_cache=False, layout=layout)[0]
        return hidden

    def bucket_of(self, index: int) -> PromptBucket:
        """Return the bucket that holds one of the prompts."""
        return next(bucket for bucket in self.buckets if index in bucket.places)

    # Decoding

    def advance(self, tokens: Tensor) -> Tensor:
        positions = self.first_positions[self.prompt_of_row] + self.written
        self.tokens[:, self.written] = tokens
        self.written += 1
        hidden = self._run(tokens[:, None], positions[:, None], self)
        return head_logits(self.model, hidden[:, 0])

    def _run(self, ids: Tensor, positions: Tensor, layout: Any) -> Tensor:
        hidden: Tensor = self.model.base_model(
            input_ids=ids.to(self.device),
            position_ids=positions.to(self.device),
            use_cache=False,
            layout=layout,
        ).last_hidden_state
        return hidden

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Attend from each row's newest token to its prompt and to its response so far."""
        rows, heads = k.shape[:2]
        head_size = q.shape[3]
        response_k, response_v = self._append_to_cache(layer, k, v)

        # Scores are float32, as in fused kernels: a bfloat16 score is too coarse to exponentiate.
        scale = head_size**-0.5 if options.scale is None else options.scale
        q = q.reshape(rows, heads, -1, head_size).float() * scale  # [R, H, Q, D]
        response_scores = q @ response_k.float().mT

        prompt_outputs, response_probs = [], []
        for bucket in self.buckets:
            scores = bucket.times_keys(layer, bucket.rows_of(q))
            scores = torch.cat([scores, bucket.rows_of(response_scores)], -1)
            if options.softcap:
                scores = scale_and_cap(scores, head_size, options._replace(scale=1.0))
            bucket.mask_padding(scores)
            probs = attention_probs(scores, options).to(v.dtype)
            on_prompt, on_response = probs.split([bucket.width, self.written], -1)
            prompt_outputs.append(bucket.times_values(layer, on_prompt))
            response_probs.append(on_response)
        output = self._in_row_order(prompt_outputs)
        output += self._in_row_order(response_probs) @ response_v
        return output.reshape(rows, 1, -1, v.shape[3])

    def _in_row_order(self, per_bucket: list[Tensor]) -> Tensor:
        """Join the results for each bucket's rows."""
        if len(per_bucket) == 1:
            return per_bucket[0]
        joined = per_bucket[0].new_empty(len(self.tokens), *per_bucket[0].shape[1:])
        for bucket, part in zip(self.buckets, per_bucket, strict=True):
            joined.index_copy_(0, bucket.rows, part)
        return joined

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        output, self.states[layer] = step(hidden, self.states[layer])
        return output

    def _append_to_cache(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the newest token's key and value, and return those of the responses so far."""
        if layer in self.response_cache:
            keys, values = self.response_cache[layer]
        else:
            shape = (*k.shape[:2], min(FIRST_TOKENS, self.max_new_tokens))
            keys, values = k.new_empty(*shape, k.shape[3]), v.new_empty(*shape, v.shape[3])
        capacity = keys.shape[2]
        if capacity < self.written:
            padding = (0, 0, 0, min(capacity // 2 + 1, self.max_new_tokens - capacity))
            keys, values = F.pad(keys, padding), F.pad(values, padding)
        self.response_cache[layer] = [keys, values]

        keys, values = keys[:, :, : self.written], values[:, :, : self.written]
        keys[:, :, -1:] = k
        values[:, :, -1:] = v
        return keys, values

    # Dropping finished rows

    def keep(self, is_live: Tensor) -> Tensor:
        if self.prefix_cache is not None:
            for row in (~is_live).nonzero()[:, 0].tolist():
                self.prefix_cache.add(*self._ids_and_state(row))

        # Live rows from the end fill the gaps, so that little of the cache has to move.
        count = int(is_live.sum())
        gaps = (~is_live[:count]).nonzero()[:, 0]
        moved = is_live[count:].nonzero()[:, 0] + count
        for caches in self.response_cache.values():
            for index, cache in enumerate(caches):
                cache[gaps, :, : self.written] = cache[moved, :, : self.written]
                caches[index] = cache[:count]
        for layer, state in self.states.items():
            for tensor in state:
                tensor[gaps] = tensor[moved]
            self.states[layer] = tuple(tensor[:count] for tensor in state)

        kept = torch.arange(count, device=self.device)
        kept[gaps] = moved
        self.prompt_of_row = self.prompt_of_row[kept]
        self.tokens = self.tokens[kept]
        for bucket in self.buckets:
            bucket.keep(kept)
        self.buckets = [bucket for bucket in self.buckets if len(bucket.rows) > 0]
        return kept

    def _ids_and_state(self, row: int) -> tuple[Tensor, dict[nn.Module, list[Tensor]]]:
        """Return a row's tokens so far, and each layer's keys and values or recurrent state."""
        index = int(self.prompt_of_row[row])
        prompt = self.prompts[index]
        state = {}
        for layer, tensors in self.states.items():
            state[layer] = [tensor[row, None].clone() for tensor in tensors]
        bucket = self.bucket_of(index)
        for layer in bucket.cache:
            keys, values = bucket.keys_and_values(layer, index)
            if self.written:
                response_k, response_v = self.response_cache[layer]
                keys = torch.cat([keys, response_k[row, :, : self.written]], 1)
                values = torch.cat([values, response_v[row, :, : self.written]], 1)
            state[layer] = [keys, values]
        return torch.cat([prompt, self.tokens[row, : self.written].cpu()]), state


def attention_probs(scores: Tensor, options: AttentionOptions) -> Tensor:
    """Return the softmax of [R, H, Q, keys], whose last key is the query's own."""
    if options.window:
        scores[..., : -options.window] = -torch.inf
    probs = scores.softmax(-1)
    if options.sinks is not None:  # a sink takes its share of the attention from the keys
        left_for_keys = (scores.logsumexp(-1) - options.sinks.view(scores.shape[1], -1)).sigmoid()
        probs *= left_for_keys[..., None]
    return probs


class PrefillLayout(PackedLayout):
    """Attention over a pack of prompts, which also fills the decoder's caches.

    Either every prompt continues from a past, or none does and they share their common starts.
    """

    def __init__(self, decoder: SharedPromptDecoder, indices: list[int]) -> None:
        self.decoder = decoder
        self.indices = indices  # among the decoder's prompts
        self.prompts = [decoder.prompts[index] for index in indices]
        self.pasts = [decoder.pasts[index] for index in indices]
        self.has_past = self.pasts[0].length > 0
        if self.has_past:
            self.row = Row([])
            for prompt, past in zip(self.prompts, self.pasts, strict=True):
                segment = self.row.add(prompt[past.length :], past.length, None)
                self.row.last.append(segment)
        else:
            self.row = Row(self.prompts)
        super().__init__(self.row.segments)
        # Where each prompt's new tokens are in the packed row.
        self.places = [places.to(decoder.device) for places in self.row.places()]

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        for bucket in self.decoder.buckets:
            bucket.allocate(layer, k, v)
        outputs: list[Tensor] = []
        for index, past, places in zip(self.indices, self.pasts, self.places, strict=True):
            keys, values = self.decoder.bucket_of(index).keys_and_values(layer, index)
            keys[:, past.length :] = k[0].index_select(1, places)
            values[:, past.length :] = v[0].index_select(1, places)
            if self.has_past:
                past_keys, past_values = past.state[layer]
                keys[:, : past.length] = past_keys[:, : past.length]
                values[:, : past.length] = past_values[:, : past.length]
                queries = q.index_select(2, places)
                outputs += self.in_blocks(queries, keys[None], values[None], options)
        if self.has_past:
            return torch.cat(outputs, 1)
        return super().attend(layer, q, k, v, options)

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        first_states = [tuple(past.state[layer]) for past in self.pasts if past.length]
        output, states = self.tree.run(step, hidden, first_states)
        prompt_states = self.decoder.prompt_states.setdefault(layer, {})
        prompt_states.update(zip(self.indices, states, strict=True))
        return output

    @functools.cached_property
    def tree(self) -> recurrent.Tree:
        return recurrent.Tree(self.segments, kept=[last or 0 for last in self.row.last])


class _UnpackedRow(NamedTuple):
    ids: Tensor
    cache: dict[str, Any]  # the model's own cache, as its keyword argument; empty if it has none
    logits: Any


class UnpackedDecoder:
    """Serves any model, far more slowly: it runs each row alone, on the model's own cache."""

    uses_cache = True

    def __init__(
        self,
        model: Any,
        prompts_per_row: Sequence[Tensor],
        max_new_tokens: int,
        prefix_cache: "PrefixCache | None" = None,
    ) -> None:
        self.model = model
        self.prefix_cache = prefix_cache
        self.prompts, self.prompt_of_row = distinct_prompts(prompts_per_row)
        self.rows: list[_UnpackedRow] = []
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def start(self) -> Tensor:
        prefilled = [self._prefill(prompt) for prompt in self.prompts]
        self.rows = [copy.deepcopy(prefilled[index]) for index in self.prompt_of_row.tolist()]
        return torch.stack([row.logits for row in self.rows])

    def advance(self, tokens: Tensor) -> Tensor:
        self.rows = list(map(self._extend, self.rows, tokens.cpu()[:, None]))
        return torch.stack([row.logits for row in self.rows])

    def keep(self, is_live: Tensor) -> Tensor:
        if self.prefix_cache is not None:
            for index in (~is_live).nonzero()[:, 0].tolist():
                self.prefix_cache.add(self.rows[index].ids, self.rows[index])
        kept = is_live.nonzero()[:, 0]
        self.rows = [self.rows[index] for index in kept.tolist()]
        return kept

    def _prefill(self, prompt: Tensor) -> _UnpackedRow:
        past = take_past(self.prefix_cache, prompt, can_cut=False)
        if not past.length or not past.state.cache:
            return self._extend(_UnpackedRow(prompt[:0], {}, None), prompt)
        row: _UnpackedRow = copy.deepcopy(past.state)
        for token in prompt[past.length :, None]:  # some recurrent layers take only one at a time
            row = self._extend(row, token)
        return row

    def _extend(self, row: _UnpackedRow, new_ids: Tensor) -> _UnpackedRow:
        """Return the row with more tokens. Without a cache, the model runs it from its start."""
        ids = torch.cat([row.ids, new_ids])
        input_ids = new_ids if row.cache else ids
        input_ids = input_ids[None].to(self.model.device)
        arguments = dict(row.cache)
        if row.cache and self.takes_positions:  # some models would count from 0 again
            positions = torch.arange(len(row.ids), len(ids), device=self.model.device)
            arguments["position_ids"] = positions[None]
        output = self.model(input_ids=input_ids, use_cache=self.uses_cache, **arguments)
        cache: dict[str, Any] = {}
        for name in ("cache", "past_key_values", "cache_params"):  # it varies with the release
            if self.uses_cache and not cache and output.get(name) is not None:
                cache[name] = output[name]
        return _UnpackedRow(ids, cache, output.logits[0, -1].to(torch.float32, copy=True))


class UncachedDecoder(UnpackedDecoder):
    """Runs each row from its start for every token."""

    uses_cache = False


def unpacked_decoder(model: Any) -> type[UnpackedDecoder]:
    """Choose the decoder for an empty model, by whether its cache gives its own logits."""

    def decoded_logits(ids: Tensor) -> Tensor:
        decoder = UnpackedDecoder(model, [ids[:1]], len(ids))
        logits = [decoder.start()]
        logits += [decoder.advance(token) for token in ids[1:, None]]
        return torch.cat(logits)

    model.set_attn_implementation("eager")
    with suppress(Exception):  # an unknown architecture may raise anything
        if not differs_from_own_pass(model, decoded_logits):
            return UnpackedDecoder
    notice(
        f"note: {type(model).__name__} does not give its own logits with its cache, so the "
        "built-in engine runs it without one, which is much slower."
    )
    return UncachedDecoder
