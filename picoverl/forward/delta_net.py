"""Gated DeltaNet layers, on a batch or on a whole packed row. https://arxiv.org/abs/2412.06464

Two operations in the layer look at earlier tokens: a short convolution, and the delta rule. The
layer's own `forward` does all the rest, while functions from here stand in for those two. Its state
is the convolution's last inputs [batch, channels, context], and the delta rule's memory.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from picoverl.forward.delta_rule import Sequences, delta_rule_from, indices_on

if TYPE_CHECKING:
    from picoverl.forward.recurrent import State, Tree

# The names of the operations in the layer's module of transformers.
CONVOLUTION = "causal_conv1d_fn"
CHUNKED_RULE = "torch_chunk_gated_delta_rule"
RECURRENT_RULE = "torch_recurrent_gated_delta_rule"


def gated_delta_net(layer: Any, hidden: Tensor, state: State) -> tuple[Tensor, State]:
    """Run [batch, tokens, width] from a state, and return the output and the next state."""
    tokens = hidden.shape[1]
    conv_inputs: Any = state[0] if state else None
    memory: Any = state[1] if state else None

    def convolve(own: Callable[..., Tensor], new: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal conv_inputs
        if conv_inputs is None:
            conv_inputs = new.new_zeros(*new.shape[:2], context_of(layer))
        inputs = torch.cat([conv_inputs, new], -1)
        conv_inputs = inputs[..., tokens:].clone()
        return own(inputs, *args, **kwargs)[..., -tokens:]

    def recur(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        nonlocal memory
        if tokens == 1 and not torch.is_grad_enabled():  # this kernel has no backward pass
            rule = getattr(_file_of(layer), RECURRENT_RULE)
        kwargs |= {"initial_state": memory, "output_final_state": True}
        output, memory = rule(*args, **kwargs)
        return output, None

    output = _forward_with(layer, hidden, {CONVOLUTION: convolve, CHUNKED_RULE: recur})
    return output, (conv_inputs, memory)


def on_row(layer: Any, hidden: Tensor, row: SpacedRow, state: State) -> tuple[Tensor, State]:
    """Run a packed row in one call of the layer, with one call of the delta rule for each level.

    `state` is () or has an entry for each segment. The next state has one for each kept segment.
    """
    next_state: list[Tensor] = []

    def convolve(own: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if state:
            side_by_side = state[0].transpose(0, 1).flatten(1)
            inputs = inputs.index_copy(2, row.context_places, side_by_side[None])
        last_inputs = inputs[0, :, row.kept_places]  # [channels, kept, context]
        next_state.append(last_inputs.transpose(0, 1))
        return own(inputs, *args, **kwargs)

    def recur(
        _own: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        if state:
            memories = state[1]
        else:
            memories = v.new_zeros(1, v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)
        # With no decay and no step, the context leaves the memory exactly as it is.
        g = g.masked_fill(row.is_context, 0.0)
        beta = beta.masked_fill(row.is_context, 0.0)

        sizes = [sum(level.lengths) for level in row.levels]
        inputs = zip(*(x.split(sizes, dim=1) for x in (q, k, v, g, beta)), strict=True)
        outputs = []
        for level, sources, level_inputs in zip(row.levels, row.memories, inputs, strict=True):
            output, final = delta_rule_from(level_inputs, memories, sources, level)
            outputs.append(output)
            if final is not None:
                memories = torch.cat([memories, final])
        next_state.append(memories.index_select(0, row.kept_memories))
        return torch.cat(outputs, dim=1), None

    spaced = F.pad(hidden, (0, 0, 1, 0)).index_select(1, row.tokens)
    output = _forward_with(layer, spaced, {CONVOLUTION: convolve, CHUNKED_RULE: recur})
    return output.index_select(1, row.places), tuple(next_state)


class SpacedRow:
    """A packed row, sorted by level, in which each segment follows a copy of its context.

    The context is the few tokens before the segment that its convolution reads, or zeros at a
    sequence's start. So one convolution over this row is right for every segment.
    """

    def __init__(self, tree: Tree, context: int, has_state: bool, device: torch.device) -> None:
        segments = tree.segments
        starts = [1, *(1 + end for end in itertools.accumulate(s.length for s in segments))]
        tokens: list[int] = []
        is_context: list[bool] = []
        last_tokens: dict[int | None, list[int]] = {None: [0] * context}
        own_places: dict[int, range] = {}
        for level in tree.levels:
            for index in level.segments:
                length, prefix = segments[index]
                tokens += [*last_tokens[prefix], *range(starts[index], starts[index + 1])]
                is_context += [True] * context + [False] * length
                last_tokens[index] = tokens[len(tokens) - context :]
                own_places[index] = range(len(tokens) - length, len(tokens))

        def before(place: int) -> list[int]:
            return list(range(place - context, place))

        def joined(parts: Sequence[Sequence[int]]) -> Tensor:
            return indices_on(device, list(itertools.chain(*parts)))

        # For each place here, its token in the packed row, counted from 1. A 0 stands for zeros.
        self.tokens = indices_on(device, tokens)
        self.is_context = torch.tensor(is_context)[:, None].to(device, non_blocking=True)
        # The places here of the packed row's tokens, of their contexts, and of the kept ends.
        in_order = [own_places[index] for index in range(len(segments))]
        self.places = joined(in_order)
        self.context_places = joined([before(places.start) for places in in_order])
        kept_places = joined([before(own_places[index].stop) for index in tree.kept])
        self.kept_places = kept_places.view(len(tree.kept), context)

        # The memories are a table: the given ones or one of zeros, and then each level's last.
        self.levels: list[Sequences] = []
        self.memories: list[Tensor] = []  # for each level, the entries that it starts from
        entry_of: dict[int | None, int] = {None: 0}
        new_entries = itertools.count(len(segments) if has_state else 1)
        for level in tree.levels:
            lengths = [context + segments[index].length for index in level.segments]
            self.levels.append(Sequences(lengths, level.keeps_states, device))
            from_prefixes = [entry_of[segments[index].prefix] for index in level.segments]
            self.memories.append(indices_on(device, level.segments if has_state else from_prefixes))
            for index in level.segments:
                entry_of[index] = next(new_entries)
        self.kept_memories = indices_on(device, [entry_of[index] for index in tree.kept])


def context_of(layer: Any) -> int:
    """Return how many earlier tokens the layer's convolution reads."""
    return int(layer.conv_kernel_size) - 1


def _forward_with(layer: Any, hidden: Tensor, stand_ins: dict[str, Callable[..., Any]]) -> Tensor:
    """Run the layer without a cache. Each stand-in gets the function that it replaces first."""
    file = _file_of(layer)
    bound: dict[str, Any] = {}
    for name, stand_in in stand_ins.items():
        bound[name] = functools.partial(stand_in, getattr(file, name))
    with mock.patch.multiple(file, **bound):
        output: Tensor = type(layer).forward(layer, hidden)
    return output


def _file_of(layer: Any) -> ModuleType:
    return sys.modules[type(layer).forward.__module__]
