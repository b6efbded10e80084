"""Attention over a packed row, plugged into unmodified transformers models.

A model whose attention implementation is `NAME` is called with a `layout`, an object that knows
which tokens may see which. Queries, keys and values are [batch, heads, tokens, head size].
"""

import functools
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from picoverl.forward import recurrent
from picoverl.forward.packing import Segment, path_to
from picoverl.models import wrappers

NAME = "picoverl"
BLOCK = 512  # queries that attend at once where there is no varlen kernel
SPARE_PAIRS = 2**14  # of a query and a key. Masking out so many costs less than one more call
# The kernel always takes grouped queries. torch 2.13 must be told; 2.11 has no such keyword.
_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class AttentionOptions(NamedTuple):
    """What a layer asks of its attention."""

    scale: float | None = None
    window: int | None = None  # tokens seen, the current one included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]; a score that takes attention, and gives no value


class Layout(Protocol):
    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Returns [batch, tokens, heads, head size]."""

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        """A recurrent layer's output. Both are [batch, tokens, width]."""


@torch.compiler.disable  # a layout differs with every micro-batch
def _dispatch(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    options = AttentionOptions(*map(kwargs.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    return layout.attend(layer, q, k, v, options), None


AttentionInterface.register(NAME, _dispatch)


def choose(model: Any, name: str) -> None:
    """For the language model. A tower for media keeps an attention of transformers' own."""
    model.set_attn_implementation(name)
    for tower in wrappers.towers_of(model):
        if hasattr(tower, "set_attn_implementation"):
            tower.set_attn_implementation("sdpa")


def causal_bias(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """An additive mask [queries, keys], for queries that are the last of the keys."""
    positions = torch.arange(keys, device=like.device)
    own = positions[keys - queries :, None]
    hidden = (positions > own) | (positions <= own - (window or keys))
    return like.new_zeros(queries, keys).masked_fill_(hidden, -torch.inf)


def scale_and_cap(scores: Tensor, head_size: int, options: AttentionOptions) -> Tensor:
    scores = scores * (head_size**-0.5 if options.scale is None else options.scale)
    return torch.tanh(scores / options.softcap) * options.softcap if options.softcap else scores


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    if options.sinks is not None:
        return _attend_with_sinks(q, k, v, bias, options)
    if options.softcap or q.is_cuda:  # CUDA's masked kernel takes no grouped queries
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    if not options.softcap:
        # That kernel also needs a mask at an aligned address, which a slice may not be.
        bias = bias.clone() if bias is not None and q.is_cuda else bias
        is_grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, bias, scale=options.scale, enable_gqa=is_grouped
        )
    scores = scale_and_cap(q @ k.mT, q.shape[-1], options)
    scores = scores if bias is None else scores + bias
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def _attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """A sink is one more key, with a value of zero. https://arxiv.org/abs/2508.10925

    Its score comes from a further channel, in which each query holds its head's sink and only that
    key is not zero. In the mask it would need a gradient, which rules the fused kernels out.
    """
    assert options.sinks is not None
    size, scale = v.shape[-1], options.scale or q.shape[-1] ** -0.5
    more = 8  # channels, as the kernels want a multiple of that
    sinks = options.sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
    q = torch.cat([F.pad(q, (0, more - 1)), sinks], -1)
    k, v = (F.pad(each, (0, more, 0, 1)) for each in (k, v))
    k[:, :, -1, -1] = 1 / scale
    bias = None if bias is None else F.pad(bias, (0, 1))
    return attend(q, k, v, bias, options._replace(scale=scale, sinks=None))[..., :size]


def has_varlen_kernel(q: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    if not q.is_cuda or q.dtype == torch.float32 or options.softcap or options.sinks is not None:
        return False
    size = q.shape[-1]
    card = torch.cuda.get_device_capability(q.device)
    has_little_memory = card in ((8, 6), (8, 9)) or card[0] == 12  # for these sizes' backward pass
    fits = size <= 256 and size % 8 == 0 and not (192 < size <= 224 and has_little_memory)
    return fits and size == v.shape[-1] and card[0] >= 8


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class _Call(NamedTuple):
    """Neighbouring segments that attend together, to keys that one mask tells apart."""

    own: list[int]
    seen: list[int]  # in order, and with those last


class PackedLayout:
    """Each segment attends to the keys of its prefixes, followed by its own.

    The cost is linear in the samples of a group; one mask for the whole group would be quadratic.
    This is no dataclass because FSDP copies those, and the layers share what it caches.
    `pictures` numbers the tokens of each picture, from 1, in a model where those see each other.
    """

    def __init__(self, segments: Sequence[Segment], pictures: Tensor | None = None) -> None:
        self.segments, self.pictures = segments, pictures
        self.lengths = [segment.length for segment in segments]
        self.paths = [path_to(index, segments) for index in range(len(segments))]
        self.options_seen: set[AttentionOptions] = set()
        self._biases: dict[int | None, Tensor] = {}  # by window
        self._masks: dict[tuple[int, int | None], Tensor | None] = {}  # by call and window
        self._varlen: tuple[Tensor, Tensor, Tensor, int] | None = None

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.options_seen.add(options._replace(sinks=None))
        if has_varlen_kernel(q, v, options) and self.pictures is None:
            return self._in_one_call(q, k, v, options)
        # Unlike slices, the parts of a split share one cheap backward step.
        queries = q.split([self._count(call.own) for call in self.calls], dim=2)
        keys, values = (each.split(self.lengths, dim=2) for each in (k, v))
        outputs: list[Tensor] = []
        for number, (call, own_q) in enumerate(zip(self.calls, queries, strict=True)):
            own_k, own_v = (_joined([x[i] for i in call.seen], 2) for x in (keys, values))
            if (key := (number, options.window)) not in self._masks:
                self._masks[key] = self._mask(call, options.window, q)
            if self._masks[key] is None:
                outputs += self.in_blocks(own_q, own_k, own_v, options)
            else:
                outputs.append(
                    attend(own_q, own_k, own_v, self._masks[key], options).transpose(1, 2)
                )
        return _joined(outputs, 1)

    def _count(self, indices: Iterable[int]) -> int:
        return sum(self.lengths[index] for index in indices)

    @functools.cached_property
    def calls(self) -> list[_Call]:
        """Short responses to a long prompt would each copy its keys, and so they share a call."""
        calls, needed = list[_Call](), 0
        for index, path in enumerate(self.paths):
            pairs = self.lengths[index] * self._count(path)
            if calls:
                both = _Call([*calls[-1].own, index], sorted({*calls[-1].seen, *path}))
                queries, keys = map(self._count, both)
                if queries <= BLOCK and queries * keys <= 1.25 * (needed + pairs) + SPARE_PAIRS:
                    calls[-1], needed = both, needed + pairs
                    continue
            calls.append(_Call([index], path))
            needed = pairs
        return calls

    def _mask(self, call: _Call, window: int | None, like: Tensor) -> Tensor | None:
        """None where a causal one will do."""
        starts = [0, *itertools.accumulate(self.lengths)]
        has_picture = (
            self.pictures is not None
            and self.pictures[starts[call.own[0]] : starts[call.own[-1] + 1]].any()
        )
        if len(call.own) == 1 and not has_picture:
            return None
        lengths = torch.tensor([self.lengths[index] for index in call.seen])
        ends = (self._count(self.paths[index]) for index in call.seen)
        positions = torch.cat([torch.arange(x - n, x) for x, n in zip(ends, lengths, strict=True)])
        distances = positions[len(positions) - self._count(call.own) :, None] - positions
        is_seen = (distances >= 0) & (distances < (window or len(positions) + 1))
        if self.pictures is not None:
            numbers = torch.cat([self.pictures[starts[i] : starts[i + 1]] for i in call.seen])
            own = numbers[len(numbers) - len(distances) :, None]
            is_seen |= (own == numbers) & (own > 0) & (distances < (window or len(positions) + 1))
        is_above = torch.tensor([[i in self.paths[own] for i in call.seen] for own in call.own])
        is_above = is_above.repeat_interleave(lengths[-len(call.own) :], 0)
        is_seen &= is_above.repeat_interleave(lengths, 1)
        return like.new_zeros(is_seen.shape).masked_fill_(~is_seen.to(like.device), -torch.inf)

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        return self.recur_from({}, step, hidden, kept=())[0]

    def recur_from(
        self, first: dict[int, recurrent.State], step: recurrent.Step, hidden: Tensor, kept: Any
    ) -> tuple[Tensor, dict[int, recurrent.State]]:
        """Level by level. Also gives the states that the segments in `kept` leave."""
        parts, outputs, states = hidden[0].split(self.lengths), {}, dict[Any, recurrent.State]()
        needed = {*kept, *(segment.prefix for segment in self.segments)}
        levels = defaultdict(list)
        for index, path in enumerate(self.paths):
            levels[(len(path), True) if index in needed else (math.inf, False)].append(index)
        for (_, keeps), indices in sorted(levels.items()):
            before = [first.get(i) or states.get(self.segments[i].prefix, ()) for i in indices]
            results = recurrent.in_batches(step, [parts[i] for i in indices], before, keeps)
            for index, result in zip(indices, results, strict=True):
                outputs[index], states[index] = result
        return torch.cat([outputs[index] for index in range(len(parts))])[None], states

    def in_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Iterator[Tensor]:
        """The outputs of queries that are the last of the keys. Memory is linear in the keys."""
        end, is_long = k.shape[2] - q.shape[2], q.shape[2] > BLOCK
        self._bias(min(BLOCK, q.shape[2]), k.shape[2], options.window, q)
        for block in q.split(BLOCK, dim=2) if is_long else [q]:
            start = max(0, end + 1 - options.window) if options.window else 0
            end += block.shape[2]
            keys, values = (x if end - start == x.shape[2] else x[:, :, start:end] for x in (k, v))
            bias = self._bias(block.shape[2], end - start, options.window, q)
            # Those paths would keep scores, or a copy of the mask, for the backward pass.
            keeps_much = options.softcap or options.sinks is not None or q.is_cuda
            if is_long and q.requires_grad and keeps_much:
                output = checkpoint(attend, block, keys, values, bias, options, use_reentrant=False)
            else:
                output = attend(block, keys, values, bias, options)
            yield output.transpose(1, 2)

    def _bias(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        """Every mask is the last corner of a larger one, so all share their memory."""
        rows, columns = self._biases[window].shape if window in self._biases else (0, 0)
        if queries > rows or keys > columns:
            self._biases[window] = causal_bias(max(queries, rows), max(keys, columns), window, like)
        return self._biases[window][-queries:, -keys:]

    def _in_one_call(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Flash attention aligns a causal mask with the end of the keys, as a prefix needs."""
        if self._varlen is None:
            places = torch.arange(q.shape[2]).split(self.lengths)
            visible = [torch.cat([places[index] for index in path]) for path in self.paths]
            key_lengths = [len(each) for each in visible]
            starts = [
                torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
                for lengths in (self.lengths, key_lengths)
            ]
            sent = [each.to(q.device, non_blocking=True) for each in (torch.cat(visible), *starts)]
            self._varlen = (sent[0], sent[1], sent[2], max(key_lengths))
        key_index, query_starts, key_starts, most_keys = self._varlen
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        output = varlen_attn(
            q.contiguous(),
            k.index_select(0, key_index),
            v.index_select(0, key_index),
            query_starts,
            key_starts,
            max(self.lengths),
            most_keys,
            scale=options.scale,
            window_size=(options.window - 1 if options.window else -1, 0),
            **_GROUPED_QUERIES,
        )
        assert isinstance(output, Tensor)
        return output[None]
