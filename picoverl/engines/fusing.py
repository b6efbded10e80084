"""Fewer and faster matrix products for the built-in engine, whose weights do not change."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from picoverl.forward import cpu

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # which have one input


class _Fused:
    """The first layer's call works out the results of all."""

    def __init__(self, layers: list[Any]) -> None:
        self.sizes = [len(layer.weight) for layer in layers]
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.product: Any = cpu.reordered(weight, bias)
        if self.product is None:
            self.product = functools.partial(F.linear, weight=weight, bias=bias)
            for layer, part in zip(layers, weight.split(self.sizes), strict=True):
                layer.weight.data = part  # no second copy
        self.input: Tensor | None = None
        self.results: dict[int, Tensor] = {}

    def __call__(self, index: int, x: Tensor) -> Tensor:
        if x is not self.input or index not in self.results:
            self.input, self.results = x, dict(enumerate(self.product(x).split(self.sizes, -1)))
        result = self.results.pop(index)
        self.input = self.input if self.results else None
        return result


def prepare(model: nn.Module) -> None:
    """Call it whenever the weights have been loaded, or dropped."""
    groups = []
    for module in model.modules():
        for names in SIBLINGS:
            layers: list[Any] = [module._modules.get(name) for name in names]
            if all(type(each) is nn.Linear and not each.weight.is_meta for each in layers):
                kinds = {(each.in_features, each.bias is None) for each in layers}
                groups += [layers] * (len(kinds) == 1)
    cpu.reorder_weights(model, but=[layer for layers in groups for layer in layers])
    for layers in groups:
        fused = _Fused(layers)
        for index, layer in enumerate(layers):
            layer.forward = functools.partial(fused, index)
