"""Attention over a packed row, plugged into unmodified transformers models.

A model whose attention implementation is `NAME` is called with a `layout`: an object that knows
which tokens may see which, and that computes the attention. `PackedLayout` is the one for training.
Queries, keys and values are [batch, heads, tokens, head size].
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from picoverl import distributed
from picoverl.forward import recurrent
from picoverl.forward.packing import Segment, path_to
from picoverl.models import wrappers

NAME = "picoverl"
BLOCK = 512  # the most queries in one call, where there is no variable-length kernel
PAIRS_PER_CALL = 2**14  # a call's overhead, as the number of query-key pairs that cost as much

# Each segment takes a copy of its prefixes' keys and values. These bound the copies at any moment.
KEYS_PER_TOKEN = 4
MIN_KEYS = 4096
KEYS_PER_SEQUENCE = 128  # the kernel's backward pass pads a buffer by as much for each sequence

# The kernel always takes grouped queries. torch 2.13 must be told so; 2.11 has no such keyword.
_VARLEN_OPTIONS: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _VARLEN_OPTIONS["enable_gqa"] = True


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention."""

    scale: float | None = None
    window: int | None = None  # tokens seen, the current one included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]; an extra score in the softmax, which has no value


class Layout(Protocol):
    """The only part of a forward pass in which tokens see each other."""

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Return an attention layer's output, as [batch, tokens, heads, head size]."""

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        """Return a recurrent layer's output. It is [batch, tokens, width], as `hidden` is."""


@torch.compiler.disable  # the layout differs with every micro-batch
def _call_layout(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    options = AttentionOptions(
        scale=kwargs.get("scaling"),
        window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
    )
    return layout.attend(layer, q, k, v, options), None


AttentionInterface.register(NAME, _call_layout)


def choose(model: Any, name: str) -> None:
    """Set the language model's attention implementation. Image and audio encoders use SDPA."""
    model.set_attn_implementation(name)
    for tower in wrappers.towers_of(model):
        if hasattr(tower, "set_attn_implementation"):
            tower.set_attn_implementation("sdpa")


# The packed row


class _Call(NamedTuple):
    """Neighbouring segments whose attention is computed in one call, with one mask."""

    query_segments: list[int]
    key_segments: list[int]  # in order, so the query segments come last


class _VarlenCall(NamedTuple):
    """Neighbouring segments that the variable-length kernel takes together."""

    queries: int
    key_index: Tensor  # for each segment in turn, the places in the row of the keys that it sees
    query_starts: Tensor
    key_starts: Tensor
    max_queries: int
    max_keys: int


def key_limit(tokens: float) -> float:
    """Return the most keys that one layer's attention holds copies of, in a row of this length."""
    return max(MIN_KEYS, KEYS_PER_TOKEN * tokens)


class PackedLayout:
    """Each segment attends to the keys of its prefixes, followed by its own.

    The cost is linear in the samples of a group, where one mask for the row would be quadratic.
    If the copies of the prefixes' keys would exceed `key_limit`, each call makes its own and drops
    them, and makes them again in the backward pass.

    `image_numbers` is for a model in which the tokens of an image all see each other: it numbers
    each token's image from 1, and is 0 for text.

    This is no dataclass because FSDP copies those, and the layers share what it caches.
    """

    def __init__(self, segments: Sequence[Segment], image_numbers: Tensor | None = None) -> None:
        self.segments = segments
        self.image_numbers = image_numbers
        self.lengths = [segment.length for segment in segments]
        self.paths = [path_to(index, segments) for index in range(len(segments))]
        self.key_limit = key_limit(sum(self.lengths))
        # These three are for the check at the start.
        self.options_seen: set[AttentionOptions] = set()
        self.layers_seen: set[nn.Module] = set()
        self.repeats_a_layer = False
        self._causal_biases: dict[int | None, Tensor] = {}  # by window
        self._tree_biases: dict[tuple[int, int | None], Tensor | None] = {}  # by call and window
        self._varlen_calls: list[_VarlenCall] = []

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.options_seen.add(options._replace(sinks=None))
        self.repeats_a_layer |= layer in self.layers_seen
        self.layers_seen.add(layer)
        if has_varlen_kernel(q, v, options) and self.image_numbers is None:
            return self._attend_with_varlen_kernel(q, k, v, options)
        return self._attend_with_masks(q, k, v, options)

    # On a GPU: flash attention, usually in one call for the whole row

    def _attend_with_varlen_kernel(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        if not self._varlen_calls:
            self._varlen_calls = [self._varlen_call(run, q.device) for run in self._runs()]
        calls = self._varlen_calls
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        if len(calls) == 1:
            return _attend_varlen(calls[0], options, q, k, v)[None]
        outputs = []
        for call, queries in zip(calls, q.split([call.queries for call in calls]), strict=True):
            outputs.append(_recomputed(_attend_varlen, call, options, queries, k, v))
        return torch.cat(outputs)[None]

    def _runs(self) -> list[list[int]]:
        """Return the segments in runs of neighbours, each with keys up to the limit."""
        runs: list[list[int]] = [[]]
        keys_in_run = 0
        for index, path in enumerate(self.paths):
            keys = self._tokens_in(path) + KEYS_PER_SEQUENCE
            if runs[-1] and keys_in_run + keys > self.key_limit:
                runs.append([])
                keys_in_run = 0
            runs[-1].append(index)
            keys_in_run += keys
        return runs

    def _varlen_call(self, segments: list[int], device: torch.device) -> _VarlenCall:
        def starts(lengths: list[int]) -> Tensor:
            on_host = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
            return on_host.to(device, non_blocking=True)

        paths = [self.paths[index] for index in segments]
        places = torch.arange(sum(self.lengths)).split(self.lengths)
        key_index = _concatenate(places, itertools.chain(*paths), dim=0)
        query_lengths = [self.lengths[index] for index in segments]
        key_lengths = [self._tokens_in(path) for path in paths]
        return _VarlenCall(
            queries=sum(query_lengths),
            key_index=key_index.to(device, non_blocking=True),
            query_starts=starts(query_lengths),
            key_starts=starts(key_lengths),
            max_queries=max(query_lengths),
            max_keys=max(key_lengths),
        )

    # Everywhere else: a few segments at a time, with a mask

    def _attend_with_masks(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        # Unlike slices, the parts of a split share one cheap step in the backward pass.
        queries = q.split([self._tokens_in(call.query_segments) for call in self.calls], dim=2)
        keys = k.split(self.lengths, dim=2)
        values = v.split(self.lengths, dim=2)
        all_keys = sum(self._tokens_in(call.key_segments) for call in self.calls)
        outputs: list[Tensor] = []
        for number, (call, call_q) in enumerate(zip(self.calls, queries, strict=True)):
            if (number, options.window) not in self._tree_biases:
                self._tree_biases[number, options.window] = self._tree_bias(call, options.window, q)
            parts = [x[index] for x in (keys, values) for index in call.key_segments]
            function = functools.partial(self._one_call, self._tree_biases[number, options.window])
            # On a GPU, `attend` copies the keys for each head. `in_blocks` sees to longer calls.
            if all_keys > self.key_limit or (q.is_cuda and call_q.shape[2] <= BLOCK):
                outputs += _recomputed(function, options, call_q, *parts)
            else:
                outputs += function(options, call_q, *parts)
        return _concatenate(outputs, range(len(outputs)), dim=1)

    def _one_call(
        self, bias: Tensor | None, options: AttentionOptions, q: Tensor, *parts: Tensor
    ) -> list[Tensor]:
        """Return a call's output in blocks. `parts` are its segments' keys, then their values."""
        count = len(parts) // 2
        k = _concatenate(parts, range(count), dim=2)
        v = _concatenate(parts, range(count, 2 * count), dim=2)
        if bias is None:
            return list(self.in_blocks(q, k, v, options))
        return [attend(q, k, v, bias, options).transpose(1, 2)]

    @functools.cached_property
    def calls(self) -> list[_Call]:
        """Return the segments in groups that share a call, where little is masked out in return.

        Otherwise each short response to a long prompt would copy that prompt's keys.
        """
        calls: list[_Call] = []
        useful_pairs = 0  # of a query and a key, in the last call
        for index, path in enumerate(self.paths):
            pairs = self.lengths[index] * self._tokens_in(path)
            if calls:
                last = calls[-1]
                merged = _Call([*last.query_segments, index], sorted({*last.key_segments, *path}))
                queries = self._tokens_in(merged.query_segments)
                merged_pairs = queries * self._tokens_in(merged.key_segments)
                affordable_pairs = 1.25 * (useful_pairs + pairs) + PAIRS_PER_CALL
                if queries <= BLOCK and merged_pairs <= affordable_pairs:
                    calls[-1] = merged
                    useful_pairs += pairs
                    continue
            calls.append(_Call([index], path))
            useful_pairs = pairs
        return calls

    def _tree_bias(self, call: _Call, window: int | None, like: Tensor) -> Tensor | None:
        """Return the call's additive mask [queries, keys], or None if it is simply causal."""
        queries = self._tokens_in(call.query_segments)
        images = None
        if self.image_numbers is not None:
            images = _concatenate(self.image_numbers.split(self.lengths), call.key_segments, dim=0)
            images_of_queries = images[len(images) - queries :, None]
        has_image = images is not None and bool(images_of_queries.any())
        if len(call.query_segments) == 1 and not has_image:
            return None

        # A query sees the keys that are at earlier positions, or in its image,
        segment_positions = []
        for index in call.key_segments:
            end = self._tokens_in(self.paths[index])
            segment_positions.append(torch.arange(end - self.lengths[index], end))
        positions = torch.cat(segment_positions)
        distances = positions[len(positions) - queries :, None] - positions
        is_seen = distances >= 0
        if has_image:
            is_seen |= (images_of_queries == images) & (images_of_queries > 0)
        # if they are within its window,
        if window:
            is_seen &= distances < window
        # and in its own segment or a prefix of that.
        on_path = []
        for query_segment in call.query_segments:
            on_path.append([index in self.paths[query_segment] for index in call.key_segments])
        key_lengths = torch.tensor(self.lengths)[call.key_segments]
        query_lengths = key_lengths[-len(call.query_segments) :]
        is_on_path = torch.tensor(on_path).repeat_interleave(query_lengths, dim=0)
        is_seen &= is_on_path.repeat_interleave(key_lengths, dim=1)
        is_seen = is_seen.to(like.device, non_blocking=True)
        return like.new_zeros(is_seen.shape).masked_fill_(~is_seen, -torch.inf)

    def in_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Iterator[Tensor]:
        """Yield causal attention for a block of queries at a time, so memory is linear in the keys.

        The queries belong to the last of the keys.
        """
        queries, keys = q.shape[2], k.shape[2]
        self._causal_bias(min(BLOCK, queries), keys, options.window, q)  # make the largest first
        is_long = queries > BLOCK
        # These cases would store the scores, or a copy of the mask, for the backward pass.
        stores_much = bool(options.softcap) or options.sinks is not None or q.is_cuda

        end = keys - queries
        blocks = q.split(BLOCK, dim=2) if is_long else [q]
        for block in blocks:
            start = max(0, end + 1 - options.window) if options.window else 0
            end += block.shape[2]
            block_k, block_v = k, v
            if end - start < keys:  # even a slice of everything has a cost in the backward pass
                block_k, block_v = k[:, :, start:end], v[:, :, start:end]
            bias = self._causal_bias(block.shape[2], end - start, options.window, q)
            arguments = (block, block_k, block_v, bias, options)
            if is_long and stores_much and q.requires_grad:
                output = _recomputed(attend, *arguments)
            else:
                output = attend(*arguments)
            yield output.transpose(1, 2)

    def _causal_bias(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        """Return a causal mask as the lower right corner of the largest so far, to share memory."""
        rows = columns = 0
        if window in self._causal_biases:
            rows, columns = self._causal_biases[window].shape
        if queries > rows or keys > columns:
            larger = causal_bias(max(queries, rows), max(keys, columns), window, like)
            self._causal_biases[window] = larger
        return self._causal_biases[window][-queries:, -keys:]

    def _tokens_in(self, segments: Iterable[int]) -> int:
        return sum(self.lengths[index] for index in segments)

    # Recurrent layers

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        output, _ = self.tree.run(step, hidden)
        return output

    @functools.cached_property
    def tree(self) -> recurrent.Tree:
        return recurrent.Tree(self.segments)


def _concatenate(parts: Sequence[Tensor], indices: Iterable[int], dim: int) -> Tensor:
    """Concatenate the parts with these indices. A single one is not copied."""
    chosen = [parts[index] for index in indices]
    if len(chosen) == 1:
        return chosen[0]
    return torch.cat(chosen, dim)


def _recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function, and keep nothing but its arguments for the backward pass."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


# One call of attention


def has_varlen_kernel(q: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    """Return whether torch's variable-length flash attention supports these inputs."""
    if not q.is_cuda or q.dtype == torch.float32 or options.softcap or options.sinks is not None:
        return False
    head_size = q.shape[-1]
    if head_size > 256 or head_size % 8 or head_size != v.shape[-1]:
        return False
    capability = distributed.compute_capability()
    # These cards have too little shared memory for the backward pass of some head sizes.
    if capability in ((8, 6), (8, 9)) or capability[0] == 12:
        return not 192 < head_size <= 224
    return capability[0] >= 8


def _attend_varlen(
    call: _VarlenCall, options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Treat each segment as a sequence of its own, with a copy of its prefixes' keys.

    The kernel aligns its causal mask with the end of the keys, which is what a prefix needs.
    Tensors here are [tokens, heads, head size], and `k` and `v` are those of the whole row.
    """
    tokens_before = options.window - 1 if options.window else -1  # -1 is no limit
    output = varlen_attn(
        q.contiguous(),
        k.index_select(0, call.key_index),
        v.index_select(0, call.key_index),
        call.query_starts,
        call.key_starts,
        call.max_queries,
        call.max_keys,
        scale=options.scale,
        window_size=(tokens_before, 0),
        **_VARLEN_OPTIONS,
    )
    assert isinstance(output, Tensor)
    return output


def causal_bias(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """Return an additive mask [queries, keys], for queries that belong to the last of the keys."""
    key_positions = torch.arange(keys, device=like.device)
    query_positions = key_positions[keys - queries :, None]
    is_hidden = key_positions > query_positions
    if window:
        is_hidden |= key_positions <= query_positions - window
    return like.new_zeros(queries, keys).masked_fill_(is_hidden, -torch.inf)


def scale_and_cap(scores: Tensor, head_size: int, options: AttentionOptions) -> Tensor:
    scale = head_size**-0.5 if options.scale is None else options.scale
    scores = scores * scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    return scores


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Return attention under an additive mask, as [batch, heads, tokens, head size]."""
    if options.sinks is not None:
        return _attend_with_sinks(q, k, v, bias, options)
    if options.softcap or q.is_cuda:  # CUDA's masked kernel takes no grouped queries
        queries_per_key = q.shape[1] // k.shape[1]
        k = k.repeat_interleave(queries_per_key, dim=1)
        v = v.repeat_interleave(queries_per_key, dim=1)

    if options.softcap:  # SDPA has no cap
        scores = scale_and_cap(q @ k.mT, q.shape[-1], options)
        if bias is not None:
            scores = scores + bias
        return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    if bias is not None and q.is_cuda:
        bias = bias.clone()  # the kernel needs an aligned address, which a slice may not have
    is_grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, bias, scale=options.scale, enable_gqa=is_grouped)


def _attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Treat the sink as one more key, whose value is zero. https://arxiv.org/abs/2508.10925

    Its score comes from an extra channel, in which each query holds its head's sink and only that
    key is not zero. In the mask, the score would need a gradient, which rules out fused kernels.
    """
    assert options.sinks is not None
    head_size = v.shape[-1]
    scale = options.scale or q.shape[-1] ** -0.5
    extra_channels = 8  # the kernels want a multiple of that
    sinks = options.sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
    q = torch.cat([F.pad(q, (0, extra_channels - 1)), sinks], -1)
    k = F.pad(k, (0, extra_channels, 0, 1))
    v = F.pad(v, (0, extra_channels, 0, 1))
    k[:, :, -1, -1] = 1 / scale
    if bias is not None:
        bias = F.pad(bias, (0, 1))
    return attend(q, k, v, bias, options._replace(scale=scale, sinks=None))[..., :head_size]
