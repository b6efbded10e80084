"""Activation checkpointing, of no more than the memory demands. https://arxiv.org/abs/2205.05198

A block keeps its input alone, or also the results of its matrix products, or everything. A byte
of products spares the most work, so all blocks get those before any keeps the rest.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

PRODUCTS: tuple[str, ...] = ("mm", "addmm", "_grouped_mm", "_linear_pointwise")
PRODUCTS += ("_scaled_dot_product_flash_attention_for_cpu",)


def activations_per_token(config: PreTrainedConfig, tensor_ranks: int = 1) -> tuple[float, float]:
    """In one block: the results of its products, and all that its backward pass needs."""
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * width
    if experts := getattr(config, "num_experts_per_tok", None):  # each gets a copy of the token
        inner = experts * ((getattr(config, "moe_intermediate_size", None) or inner) + width)
    split = (width + inner) / tensor_ranks
    return 2 * width + 2 * split, 8 * width + 4 * split


class _Products(TorchDispatchMode):
    """Puts the products' results in `kept`, or else takes them from there."""

    def __init__(self, kept: deque[Any], takes: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.kept, self.takes = kept, takes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func._opname in PRODUCTS and DTensor not in types
        if self.takes and is_product and self.kept and (known := self.kept.popleft()) is not None:
            return known
        result = func(*args, **kwargs or {})
        if not self.takes and is_product:
            self.kept.append(tree_map(Tensor.detach, result))
        elif not self.takes and func._schema.is_mutable:
            self._forget([*args, *(kwargs or {}).values()])
        return result

    def _forget(self, arguments: list[Any]) -> None:
        """What has been changed in place must be computed again."""
        storages = [x.untyped_storage() for x in arguments if isinstance(x, Tensor)]
        for index, each in enumerate(list(self.kept)):
            own = [] if each is None else tree_leaves(each)
            if any(tensor.untyped_storage() is x for tensor in own for x in storages):
                self.kept[index] = None


def _keeping_products() -> tuple[_Products, _Products]:
    kept = deque[Any]()
    return _Products(kept, takes=False), _Products(kept, takes=True)


class Recomputation:
    """Of one model's blocks. `room` is the bytes that they may keep besides their inputs."""

    def __init__(self, blocks: list[nn.Module], can_keep_products: bool) -> None:
        self.count, self.can_keep_products = len(blocks), can_keep_products
        self.room, self.bytes_a_token = 0.0, (1.0, 2.0)
        self.tokens = 0  # to plan for; 0 for those of each micro-batch
        for index, block in enumerate(blocks):
            block.forward = functools.partial(self._forward, len(blocks) - index, block.forward)

    def counts(self, tokens: int) -> tuple[float, float]:
        """How many of the last blocks keep everything, and how many at least their products."""
        products, everything = (tokens * each for each in self.bytes_a_token)
        if not self.can_keep_products:
            return self.room / everything, 0
        return (self.room - self.count * products) / (everything - products), self.room / products

    def _forward(self, place: int, own: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # transformers' own switch works only in train mode, which would turn dropout on.
        hidden = arguments[0] if arguments else options["hidden_states"]
        whole, with_products = self.counts(self.tokens or hidden.shape[:-1].numel())
        if place <= whole or not torch.is_grad_enabled():
            return own(*arguments, **options)
        how: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        how |= {"context_fn": _keeping_products} if place <= with_products else {}
        return checkpoint(own, *arguments, **how, **options)
