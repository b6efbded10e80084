"""Recurrent layers in a packed row: each segment starts from the state that its prefix left.

An adapter runs one kind of layer on [batch, tokens, width] from a given state, and returns the
output and the next state. To add a kind, write an adapter and put it in `ADAPTERS`. The trainer and
the built-in engine both use it, and it is checked against the model's own pass at the start.
"""

import functools
import inspect
import math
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

# Each tensor is [batch, ...], and does not grow with the tokens. The state at the start is ().
State = tuple[Tensor, ...]
Step = Callable[[Tensor, State], tuple[Tensor, State]]  # an adapter that is bound to its layer

KERNEL_CHUNK = 64  # the kernels pad the tokens to a multiple of this, so such padding is free


def gated_delta_net(layer: Any, hidden: Tensor, state: State) -> tuple[Tensor, State]:
    """Run a Gated DeltaNet layer: https://arxiv.org/abs/2412.06464

    Its state is the convolution's last inputs and the delta rule's matrix.
    """
    cache = _DeltaNetCache(layer.layer_idx, state)
    output = type(layer).forward(layer, hidden, cache)
    return output, (cache.conv_inputs, cache.memory)


class _DeltaNetCache:
    """Stands in for transformers' cache, whose in-place writes autograd cannot follow."""

    def __init__(self, layer_index: int, state: State) -> None:
        self.conv_inputs: Any = None
        self.memory: Any = None
        if state:
            self.conv_inputs, self.memory = state
        # With record_past, even a single token avoids the in-place convolution.
        layer_cache = SimpleNamespace(record_past=True, recurrent_states=[self.memory])
        self.layers = {layer_index: layer_cache}

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self.memory is not None

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """Withhold the state, so that even a single token avoids the in-place convolution."""

    def get_recurrent_state(self, *_: Any, **__: Any) -> Any:
        return self.memory

    def get_recurrent_states_to_keep(self, _index: int) -> int:
        return 0

    def update_conv_state(self, new: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        if self.conv_inputs is None:
            inputs = F.pad(new, (conv_kernel_size - 1, 0))
        else:
            inputs = torch.cat([self.conv_inputs, new], -1)
        self.conv_inputs = inputs[..., new.shape[-1] :].clone()
        return inputs

    def update_recurrent_state(self, memory: Tensor, _index: int) -> None:
        self.memory = memory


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
        next_states = zip(*(tensor.split(1) for tensor in next_state), strict=True)
        for index, output, state in zip(indices, outputs, next_states, strict=True):
            if not keeps_states:
                state = ()
            results[index] = (output[: len(parts[index])], state)
    return results


def joined(states: Sequence[State]) -> State:
    """Concatenate states along the batch."""
    return tuple(map(torch.cat, zip(*states, strict=True)))


@contextmanager
def reference_kernels(model: nn.Module) -> Iterator[None]:
    """Allow a pass on the host, where transformers would otherwise call an installed GPU kernel."""
    kernels = []
    for name_of_file in {type(module).__module__ for module in model.modules()}:
        namespace = vars(sys.modules[name_of_file])
        for name, function in namespace.items():
            if inspect.isfunction(function) and "hub_kernels" in function.__code__.co_filename:
                kernels.append((namespace, name, function))
    for namespace, name, function in kernels:
        namespace[name] = inspect.unwrap(function)
    try:
        yield
    finally:
        for namespace, name, function in kernels:
            namespace[name] = function
