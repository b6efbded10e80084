"""Attention over a packed row, plugged into unmodified transformers models.

A model whose attention implementation is `NAME` is called with a `layout`, an object that knows
which tokens may see which. Queries, keys and values are [batch, heads, tokens, head size].
"""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from picoverl.forward import recurrent
from picoverl.forward.packing import Segment

NAME = "picoverl"
BLOCK = 512  # queries that attend at once where there is no varlen kernel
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


class PackedLayout:
    """Each segment attends to its prefix's keys followed by its own.

    The cost is linear in the samples of a group; one mask for the whole group would be quadratic.
    This is no dataclass because FSDP copies those, and the layers share what it caches.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.lengths = [segment.length for segment in segments]
        self.options_seen: set[AttentionOptions] = set()
        self._biases: dict[int | None, Tensor] = {}  # by window
        self._varlen: tuple[Tensor, Tensor, Tensor, int] | None = None

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.options_seen.add(options._replace(sinks=None))
        if has_varlen_kernel(q, v, options):
            return self._in_one_call(q, k, v, options)
        # Unlike slices, the parts of a split share one cheap backward step.
        queries, keys, values = (each.split(self.lengths, dim=2) for each in (q, k, v))
        outputs: list[Tensor] = []
        for index, own_q in enumerate(queries):
            own_k, own_v = self._visible(keys, index, dim=2), self._visible(values, index, dim=2)
            outputs += self.in_blocks(own_q, own_k, own_v, options)
        return torch.cat(outputs, dim=1)

    def recur(self, layer: nn.Module, step: recurrent.Step, hidden: Tensor) -> Tensor:
        parts = hidden[0].split(self.lengths)
        prefixes = {segment.prefix for segment in self.segments if segment.prefix is not None}
        done: dict[int | None, tuple[Tensor, recurrent.State]] = {None: (hidden, ())}
        for are_prefixes in (True, False):
            indices = [i for i in range(len(parts)) if (i in prefixes) == are_prefixes]
            states = [done[self.segments[index].prefix][1] for index in indices]
            results = recurrent.in_batches(step, [parts[i] for i in indices], states, are_prefixes)
            done.update(zip(indices, results, strict=True))
        return torch.cat([done[index][0] for index in range(len(parts))])[None]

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

    def _visible(self, parts: Sequence[Tensor], index: int, dim: int) -> Tensor:
        prefix = self.segments[index].prefix
        return parts[index] if prefix is None else torch.cat([parts[prefix], parts[index]], dim)

    def _in_one_call(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Flash attention aligns a causal mask with the end of the keys, as a prefix needs."""
        if self._varlen is None:
            places = torch.arange(q.shape[2]).split(self.lengths)
            visible = [self._visible(places, index, dim=0) for index in range(len(places))]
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
