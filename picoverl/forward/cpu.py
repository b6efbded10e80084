"""The few things that only a CPU needs in order to be fast."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALLEST_WEIGHT = 2**16  # below this, oneDNN's set-up for each new shape costs more than it saves


@functools.cache
def onednn_is_faster() -> bool:
    """torch's float32 default, MKL, wins on Intel; it runs at half speed on AMD with AVX-512."""
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # which no Intel core has
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_usable = torch.backends.mkldnn.is_available() and not torch.cuda.is_available()
    return is_amd and has_avx512 and is_usable


def times_transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return times_transposed(x, weight, bias)

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = context.saved_tensors, context.needs_input_grad
        grad_output = grad_outputs[0].flatten(0, -2).contiguous()
        grad_weight = None
        if needs[1]:
            left, right = grad_output.to_mkldnn(), x.flatten(0, -2).to_mkldnn()
            grad_weight = torch.mkldnn_linear_backward_weights(left, right, weight, False)[0]
        grad_x = times_transposed(grad_output, weight.T).view(x.shape) if needs[0] else None
        return grad_x, grad_weight, grad_output.sum(0) if needs[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    is_large = weight.numel() >= SMALLEST_WEIGHT and x.numel() > 0
    is_worth_it = is_large and weight.dtype == torch.float32 and onednn_is_faster()
    product: Tensor = (_Linear.apply if is_worth_it else F.linear)(x, weight, bias)
    return product


def use_onednn(model: nn.Module) -> None:
    for layer in _linear_layers(model) if onednn_is_faster() else ():
        layer.forward = functools.partial(_forward, layer)


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def can_reorder(weight: Tensor) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (weight.is_cpu and is_x86 and torch.backends.mkldnn.is_available()):
        return False
    is_native = weight.dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported()
    return is_native and weight.numel() >= SMALLEST_WEIGHT


def reorder_weights(model: nn.Module, but: Collection[nn.Module] = ()) -> None:
    """Each layer takes a copy of its present weight in oneDNN's own order, or drops its old copy.

    A product would otherwise reorder the weight itself, every time. With the few rows of a
    decoding step, that takes nearly as long as the multiplying.
    """
    for layer in _linear_layers(model):
        vars(layer).pop("forward", None)
        if layer not in but and (product := reordered(layer.weight, layer.bias)):
            layer.forward = product


def reordered(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    if not can_reorder(weight):
        return None
    ordered = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    return functools.partial(times_transposed, weight=ordered, bias=bias)


def _linear_layers(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if type(each).forward is nn.Linear.forward]
