"""Recurrent layers in a packed row: each segment starts from the state that its prefix left.

An adapter runs one kind of layer on [batch, tokens, width] from a given state, and returns the
output and the next state. To add a kind, write one and put it in `ADAPTERS`. The trainer and the
built-in engine both use it, and it is checked against the model's own pass at the start.
"""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

State = tuple[Tensor, ...]  # each [batch, ...], of a size that no length changes; () at the start
Step = Callable[[Tensor, State], tuple[Tensor, State]]

PADDING = 64  # at most, for segments that share a call. The kernels' chunks have this size


class _DeltaNetCache:
    """Stands in for transformers' cache, which writes in place where autograd cannot follow."""

    def __init__(self, index: int, state: State) -> None:
        self.inputs: Any = state[0] if state else None
        self.memory: Any = state[1] if state else None
        # record_past keeps a single token away from the in-place convolution.
        self.layers = {index: SimpleNamespace(record_past=True, recurrent_states=[self.memory])}

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self.memory is not None

    def update_conv_state(self, new: Tensor, _index: int, conv_kernel_size: int) -> Tensor:
        kept = conv_kernel_size - 1
        both = F.pad(new, (kept, 0)) if self.inputs is None else torch.cat([self.inputs, new], -1)
        self.inputs = both[..., new.shape[-1] :].clone()
        return both

    def update_recurrent_state(self, memory: Tensor, _index: int) -> None:
        self.memory = memory


def gated_delta_net(layer: Any, hidden: Tensor, state: State) -> tuple[Tensor, State]:
    """The state is the convolution's last inputs and the delta rule's matrix.

    https://arxiv.org/abs/2412.06464
    """
    cache: Any = _DeltaNetCache(layer.layer_idx, state)
    return type(layer).forward(layer, hidden, cache_params=cache), (cache.inputs, cache.memory)


# By the end of the name of the layer's class.
ADAPTERS: dict[str, Callable[[Any, Tensor, State], tuple[Tensor, State]]] = {
    "GatedDeltaNet": gated_delta_net,
}


def adapt(model: nn.Module) -> list[nn.Module]:
    """Makes the layers that have an adapter follow a `layout`, and returns them."""
    layers = []
    for layer in model.modules():
        for ending, adapter in ADAPTERS.items():
            if type(layer).__name__.endswith(ending):
                layer.forward = functools.partial(
                    _dispatch, layer, functools.partial(adapter, layer)
                )
                layers.append(layer)
    return layers


@torch.compiler.disable  # a layout differs with every micro-batch
def _dispatch(
    layer: nn.Module, step: Step, hidden_states: Tensor, *args: Any, layout: Any = None, **more: Any
) -> Any:
    if layout is None:
        return type(layer).forward(layer, hidden_states, *args, **more)
    return layout.recur(layer, step, hidden_states)


def in_batches(
    step: Step, parts: Sequence[Tensor], states: Sequence[State], keeps_states: bool
) -> list[tuple[Tensor, State]]:
    """Each part [tokens, width] from its own state. Those of like length share a call.

    Padding on the right changes no output, but it spoils the state.
    """
    batches = defaultdict(list)
    for index, (part, state) in enumerate(zip(parts, states, strict=True)):
        size = len(part) if keeps_states else -(-len(part) // PADDING)
        batches[size, bool(state)].append(index)
    results = {}
    for indices in batches.values():
        hidden = pad_sequence([parts[index] for index in indices], batch_first=True)
        outputs, after = step(hidden, joined([states[index] for index in indices]))
        each_state = zip(*(tensor.split(1) for tensor in after), strict=True)
        for index, output, state in zip(indices, outputs, each_state, strict=True):
            results[index] = (output[: len(parts[index])], state if keeps_states else ())
    return [results[index] for index in range(len(parts))]


def joined(states: Sequence[State]) -> State:
    return tuple(map(torch.cat, zip(*states, strict=True)))


@contextmanager
def reference_kernels(model: nn.Module) -> Iterator[None]:
    """For a pass on the host. transformers would call an installed GPU kernel there too."""
    names = vars(sys.modules[type(model).__module__])
    kernels = {
        name: function
        for name, function in names.items()
        if inspect.isfunction(function) and "hub_kernels" in function.__code__.co_filename
    }
    names.update({name: inspect.unwrap(function) for name, function in kernels.items()})
    try:
        yield
    finally:
        names.update(kernels)
