"""Gives fused kernels to the elementwise parts of a transformers model of any family.

Unfused, the norms, RoPE, the gated activation and the head's statistics read and write every
activation many times, which on a GPU takes about as long as the matrix products. Each kernel is
compiled from the family's own code. The products stay outside, so LoRA, tensor parallelism and
recomputation see the layers that they always do. A part that is not recognised stays as it is.
"""

import copy
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from transformers import PreTrainedModel

from picoverl.forward.kernels import Fused

DEFAULT_DEVICES = ("cuda",)  # on a CPU it gains nothing, and compiling takes time


def is_on(setting: bool | None, device_type: str) -> bool:
    """Return whether a run on this kind of device fuses, given its `model.fuse`."""
    if setting is None:
        return device_type in DEFAULT_DEVICES
    return setting


def fuse(model: nn.Module) -> None:
    """Fuse the parts of a model, in place. Call this before sharding it."""
    for module in list(_language_modules(model)):
        if isinstance(module, PreTrainedModel):
            module.has_fused_head = True  # head.py reads this
        kind = type(module)
        if not kind.__module__.startswith("transformers.") or "forward" in vars(module):
            continue  # torch's layers are fused already, and the rest may do anything
        if "Norm" in kind.__name__ and not list(module.children()):
            _fuse_norm(module)
        elif kind.__name__.endswith("Attention"):
            _fuse_rope(module)
        elif hasattr(module, "_apply_gate"):
            _fuse_gate_of_experts(module)
        elif _activations_of(module):
            _fuse_gate_of_mlp(module)


def _language_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield every module outside the towers for images and audio."""
    yield module
    for child in module.children():
        if not hasattr(child, "tower_name"):
            yield from _language_modules(child)


# Norms


def _fuse_norm(norm: nn.Module) -> None:
    template = copy.deepcopy(norm)  # it keeps the original `forward`
    names = [name for name, _ in (*norm.named_parameters(), *norm.named_buffers())]
    fused = Fused(type(norm).__name__, functools.partial(_with_weights, template, names))

    def forward(*args: Any, **kwargs: Any) -> Any:
        weights = [getattr(norm, name) for name in names]  # FSDP swaps them
        return fused(*weights, *args, **kwargs)

    norm.forward = forward


def _with_weights(module: nn.Module, names: list[str], *args: Any, **kwargs: Any) -> Any:
    """Run a module with its first arguments as its weights."""
    weights = dict(zip(names, args[: len(names)], strict=True))
    return torch.func.functional_call(module, weights, args[len(names) :], kwargs)


# RoPE


def _fuse_rope(attention: nn.Module) -> None:
    """Fuse the rotary functions that the layer finds in its file, for this layer's calls alone."""
    file = sys.modules[type(attention).__module__]
    fused: dict[str, Any] = {}
    for name in inspect.unwrap(type(attention).forward).__code__.co_names:
        if "apply_rotary" in name and name in vars(file):
            fused[name] = Fused(name, getattr(file, name))
    own_forward = attention.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return own_forward(*args, **kwargs)
        with mock.patch.multiple(file, **fused):
            return own_forward(*args, **kwargs)

    if fused:
        attention.forward = forward


# The gated activation


def _fuse_gate_of_experts(experts: Any) -> None:
    if not any(list(child.parameters()) for child in experts.children()):
        experts._apply_gate = Fused("the experts' gate", experts._apply_gate)


def _activations_of(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children that are activation functions with nothing to learn, by name."""
    found = {}
    for name, child in module.named_children():
        if name.startswith("act") and not child.state_dict():
            found[name] = child
    return found


class _OneLevelTracer(fx.Tracer):
    """Records a module's own operators, and each child as one call."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _fuse_gate_of_mlp(mlp: Any) -> None:
    """Rewrite the module's `forward` so that `activation(gate) * up` is one call."""
    if len(inspect.signature(mlp.forward).parameters) != 1:
        return  # a trace would follow only one choice of its options
    try:
        graph = _OneLevelTracer().trace(mlp)
    except Exception:  # it branches on its data, and may raise anything at a stand-in for that
        return
    for name, activation in _activations_of(mlp).items():
        for activated in graph.find_nodes(op="call_module", target=name):
            product, *other_users = activated.users
            if product.target is not operator.mul or other_users:
                continue
            (gate,) = activated.args
            (up,) = [factor for factor in product.args if factor is not activated]
            mlp.fused_gate = Fused("the gated activation", functools.partial(_gated, activation))
            with graph.inserting_before(product):
                gated = graph.call_function(operator.call, (graph.get_attr("fused_gate"), gate, up))
            product.replace_all_uses_with(gated)
            graph.erase_node(product)
            graph.erase_node(activated)
            mlp.forward = MethodType(type(fx.GraphModule(mlp, graph)).forward, mlp)
            return


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up
