"""Wraps a model's blocks: compilation, activation checkpointing and activation offload.

Checkpointing recomputes only as much as the memory demands (https://arxiv.org/abs/2205.05198).
A block keeps its input alone, or also the results of its matrix products, or everything. Products
save the most work per byte, so every block keeps those before any block keeps everything.
"""

import functools
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig

from picoverl.models import sizes, wrappers
from picoverl.models.offload import with_activations_on_host

if TYPE_CHECKING:
    from config import CriticModelConfig, ModelConfig

# The operators whose results a block may keep.
PRODUCTS = (
    "mm",
    "addmm",
    "_grouped_mm",
    "_linear_pointwise",
    "_scaled_dot_product_flash_attention_for_cpu",
)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the transformer blocks, which are the members of the outermost module lists.

    The blocks of a vision or audio tower are left out. Ranks run a tower unequally often, so FSDP
    must gather it with the root.
    """
    blocks: list[nn.Module] = []
    for child in model.children():
        if hasattr(child, "tower_name"):
            continue
        if isinstance(child, nn.ModuleList):
            blocks.extend(child)
        else:
            blocks.extend(blocks_of(child))
    return blocks


def separable_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that share no parameter with another, which FSDP can gather alone."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    blocks = []
    for block in blocks_of(model):
        inside = Counter(id(weight) for _, weight in block.named_parameters(remove_duplicate=False))
        if all(count == uses[identity] for identity, count in inside.items()):
            blocks.append(block)
    return blocks


def wrap_blocks(model: Any, cfg: "ModelConfig | CriticModelConfig", compiled: bool) -> None:
    """Wrap each block's `forward` as the settings ask. Call this before sharding."""
    blocks = blocks_of(model)
    if compiled:
        for block in blocks:
            block.forward = torch.compile(block.forward, dynamic=True)
    if cfg.enable_gradient_checkpointing:
        model.recomputation = Recomputation(blocks, can_keep_products=not compiled)
        for tower in wrappers.towers_of(model):
            Recomputation(blocks_of(tower), can_keep_products=False)
    if cfg.enable_activation_offload:
        for block in blocks:
            block.forward = with_activations_on_host(block.forward)


def activations_per_token(config: PreTrainedConfig, tensor_ranks: int = 1) -> tuple[float, float]:
    """Estimate how many numbers one block keeps per token: for its products, and for everything."""
    width = sizes.width(config)
    mlp_width = sizes.largest(config, "intermediate_size") or 4 * width
    experts = sizes.largest(config, "num_experts_per_tok")
    if experts:  # each gets a copy of the token
        expert_width = sizes.largest(config, "moe_intermediate_size") or mlp_width
        mlp_width = experts * (expert_width + width)
    split = (width + mlp_width) / tensor_ranks  # the part that tensor parallelism divides
    return 2 * width + 2 * split, 8 * width + 4 * split


class Recomputation:
    """Checkpoints a model's blocks, and lets the last ones keep what fits in a budget."""

    def __init__(self, blocks: list[nn.Module], can_keep_products: bool) -> None:
        self.block_count = len(blocks)
        self.can_keep_products = can_keep_products
        # run/memory.py sets these two once the models are loaded.
        self.budget_bytes = 0.0  # the bytes that the blocks may keep, besides their inputs
        self.bytes_per_token = (1.0, 2.0)  # in one block: for its products, and for everything
        self.tokens = 0  # the micro-batch size to plan for; 0: that of each micro-batch
        for index, block in enumerate(blocks):
            place_from_end = len(blocks) - index
            block.forward = functools.partial(self._forward, place_from_end, block.forward)

    def counts(self, tokens: int) -> tuple[float, float]:
        """Return how many of the last blocks keep everything, and how many at least products."""
        product_bytes = tokens * self.bytes_per_token[0]
        all_bytes = tokens * self.bytes_per_token[1]
        if not self.can_keep_products:
            return self.budget_bytes / all_bytes, 0
        left_after_products = self.budget_bytes - self.block_count * product_bytes
        return left_after_products / (all_bytes - product_bytes), self.budget_bytes / product_bytes

    def _forward(
        self, place_from_end: int, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        # transformers' own checkpointing works only in train mode, which would turn dropout on.
        hidden = args[0] if args else kwargs["hidden_states"]
        keep_everything, keep_products = self.counts(self.tokens or hidden.shape[:-1].numel())
        if place_from_end <= keep_everything or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
            return forward(*args, **kwargs)  # a second pass would append to the cache again
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        if place_from_end <= keep_products:
            options["context_fn"] = _keeping_products
        return checkpoint(forward, *args, **options, **kwargs)


def _keeping_products() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """Return the contexts of the forward pass and of its recomputation.

    torch's selective checkpointing raises for a model that changes a product in place, as gpt-oss
    does.
    """
    products: deque[Any] = deque()
    return _SaveProducts(products), _ReuseProducts(products)


def _is_product(operator: Any, types: Any) -> bool:
    return operator._opname in PRODUCTS and DTensor not in types


class _SaveProducts(TorchDispatchMode):
    """Appends the result of each matrix product to a queue."""

    def __init__(self, products: deque[Any]) -> None:
        super().__init__()
        self.products = products

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if _is_product(func, types):
            self.products.append(tree_map(Tensor.detach, result))
        elif func._schema.is_mutable:
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, Tensor):
                    self._invalidate(argument.untyped_storage())
        return result

    def _invalidate(self, storage: torch.UntypedStorage) -> None:
        """Put None in the place of a product that may have changed, so that it is recomputed."""
        for index, product in enumerate(list(self.products)):
            if product is None:
                continue
            if any(tensor.untyped_storage() is storage for tensor in tree_leaves(product)):
                self.products[index] = None


class _ReuseProducts(TorchDispatchMode):
    """Takes the result of each matrix product from the queue, if it is there."""

    def __init__(self, products: deque[Any]) -> None:
        super().__init__()
        self.products = products

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.products and _is_product(func, types):
            product = self.products.popleft()
            if product is not None:
                return product
        return func(*args, **(kwargs or {}))
