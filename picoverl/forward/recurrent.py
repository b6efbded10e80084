"""Recurrent layers in a packed row: each segment starts from the state that its prefix left.

An adapter runs one kind of layer on [batch, tokens, width] from a given state, and returns the
output and the next state. To add a kind, write an adapter and put it in `ADAPTERS`. The trainer and
the built-in engine both use it, and it is checked against the model's own pass at the start.

An adapter gets one call for each set of segments of similar length. Gated DeltaNet also has a form
that takes the whole row at once, in delta_net.py.
"""

import functools
import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from picoverl.forward import delta_net
from picoverl.forward.delta_net import gated_delta_net
from picoverl.forward.packing import Segment, path_to

# Each tensor is [batch, ...], and does not grow with the tokens. The state at the start is ().
State = tuple[Tensor, ...]
Step = functools.partial[tuple[Tensor, State]]  # an adapter that is bound to its layer

KERNEL_CHUNK = 64  # the kernels pad the tokens to a multiple of this, so such padding is free

# Each key is the end of the name of a layer's class.
ADAPTERS: dict[str, Callable[[Any, Tensor, State], tuple[Tensor, State]]] = {
    "GatedDeltaNet": gated_delta_net,
}


def adapt(model: nn.Module) -> list[nn.Module]:
    """Make the layers that have an adapter follow a `layout` argument, and return those layers."""
    layers = []
    for layer in model.modules():
        for ending, adapter in ADAPTERS.items():
            if type(layer).__name__.endswith(ending):
                step = functools.partial(adapter, layer)
                layer.forward = functools.partial(_call_layout, layer, step)
                layers.append(layer)
    return layers


@torch.compiler.disable  # the layout differs with every micro-batch
def _call_layout(
    layer: nn.Module,
    step: Step,
    hidden_states: Tensor,
    *args: Any,
    layout: Any = None,
    **kwargs: Any,
) -> Any:
    if layout is None:
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    return layout.recur(layer, step, hidden_states)


class Level(NamedTuple):
    """Segments that can run together, since their prefixes are in earlier levels."""

    segments: list[int]  # the longest first
    keeps_states: bool


class Tree:
    """Runs recurrent layers over a row's segments. The caller gets the states of those `kept`."""

    def __init__(self, segments: Sequence[Segment], kept: Sequence[int] = ()) -> None:
        self.segments = segments
        self.kept = kept
        self._spaced_rows: dict[int, delta_net.SpacedRow] = {}  # by the length of the context

        # Segments whose state is needed run by their depth in the tree, and then all the others.
        needs_state = {*kept, *(segment.prefix for segment in segments)}
        by_depth = defaultdict(list)
        leaves = []
        for index in sorted(range(len(segments)), key=lambda index: -segments[index].length):
            if index in needs_state:
                by_depth[len(path_to(index, segments))].append(index)
            else:
                leaves.append(index)
        self.levels = [Level(by_depth[depth], keeps_states=True) for depth in sorted(by_depth)]
        if leaves:
            self.levels.append(Level(leaves, keeps_states=False))

    def run(
        self, step: Step, hidden: Tensor, first_states: Sequence[State] = ()
    ) -> tuple[Tensor, list[State]]:
        """Return a layer's output for the row [1, tokens, width], and the kept segments' states.

        If no segment has a prefix, `first_states` may give each one a state to start from.
        """
        if step.func is not gated_delta_net:
            return self._run_in_batches(step, hidden, first_states)
        (layer,) = step.args
        context = delta_net.context_of(layer)
        if context not in self._spaced_rows:
            row = delta_net.SpacedRow(self, context, bool(first_states), hidden.device)
            self._spaced_rows[context] = row
        row = self._spaced_rows[context]
        output, state = delta_net.on_row(layer, hidden, row, joined(first_states))
        return output, separated(state) if self.kept else []

    def _run_in_batches(
        self, step: Step, hidden: Tensor, first_states: Sequence[State]
    ) -> tuple[Tensor, list[State]]:
        inputs = hidden[0].split([segment.length for segment in self.segments])
        outputs: list[Any] = [None] * len(inputs)
        states: dict[int | None, State] = {None: ()}
        for level in self.levels:
            parts = [inputs[index] for index in level.segments]
            if first_states:
                before = [first_states[index] for index in level.segments]
            else:
                before = [states[self.segments[index].prefix] for index in level.segments]
            results = in_batches(step, parts, before, level.keeps_states)
            for index, result in zip(level.segments, results, strict=True):
                outputs[index], states[index] = result
        return torch.cat(outputs)[None], [states[index] for index in self.kept]


def in_batches(
    step: Step, parts: Sequence[Tensor], states: Sequence[State], keeps_states: bool
) -> list[tuple[Tensor, State]]:
    """Run each part [tokens, width] from its state, and return its output and its next state.

    Parts of similar length share a call. Padding on the right changes no output but spoils the
    state, so with `keeps_states` only parts of equal length do. Without it, the states are ().
    """
    batches = defaultdict(list)
    for index, (part, state) in enumerate(zip(parts, states, strict=True)):
        size = len(part) if keeps_states else math.ceil(len(part) / KERNEL_CHUNK)
        batches[size, bool(state)].append(index)

    results: list[Any] = [None] * len(parts)
    for indices in batches.values():
        hidden = pad_sequence([parts[index] for index in indices], batch_first=True)
        outputs, next_state = step(hidden, joined([states[index] for index in indices]))
        for index, output, state in zip(indices, outputs, separated(next_state), strict=True):
            if not keeps_states:
                state = ()
            results[index] = (output[: len(parts[index])], state)
    return results


def joined(states: Sequence[State]) -> State:
    """Concatenate states along the batch."""
    return tuple(map(torch.cat, zip(*states, strict=True)))


def separated(state: State) -> list[State]:
    """Split a state along the batch."""
    return list(zip(*(tensor.split(1) for tensor in state), strict=True))


@contextmanager
def reference_kernels(model: nn.Module) -> Iterator[None]:
    """Allow a pass on the host, where transformers would otherwise call an installed GPU kernel."""
    with ExitStack() as patches:
        for file in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name, value in list(vars(file).items()):
                if reference := _reference_of(value):
                    patches.enter_context(mock.patch.object(file, name, reference))
        yield


def _reference_of(value: Any) -> Any:
    """Return transformers' own code for a function that a kernel may replace, or else None."""
    if isinstance(value, nn.Module):  # the `kernels` package wraps a function in a module
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    if inspect.isfunction(value) and "hub_kernels" in value.__code__.co_filename:
        return inspect.unwrap(value)
    return None
