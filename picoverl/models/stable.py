"""Keeps a token's output from depending on how many tokens follow it.

An engine computes each token before the later ones exist, and the trainer computes it together
with them. In the two cases here, transformers' own code would give them different results.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

# LongRoPE: https://arxiv.org/abs/2402.13753

_SHORT_AND_LONG = (("short_factor", "long_factor"), ("short_mscale", "long_mscale"))


def _longropes(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Yield the config's sets of LongRoPE parameters. Each layer type may have its own."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            yield parameters


def rope_switch(config: PreTrainedConfig) -> int | None:
    """Return the length past which all of a sequence's positions are encoded anew, if any."""
    for rope in _longropes(config):
        if any(rope.get(short) != rope.get(long) for short, long in _SHORT_AND_LONG):
            return int(rope["original_max_position_embeddings"])
    return None


def with_fixed_rope(config: PreTrainedConfig, max_length: int | None) -> PreTrainedConfig:
    """Return a copy in which every sequence is encoded as one of `max_length` is, as in vLLM."""
    config = copy.deepcopy(config)
    if max_length is None:
        return config
    for rope in _longropes(config):
        is_long = max_length > rope["original_max_position_embeddings"]
        for short, long in _SHORT_AND_LONG:
            if short in rope and long in rope:
                rope[short] = rope[long] = rope[long if is_long else short]
    return config


# Sparse attention: https://arxiv.org/abs/2512.02556


def break_ties_by_position(model: nn.Module) -> None:
    """Make each indexer, which picks the keys that a query sees, prefer the first of equal keys.

    Its scores come from a ReLU, so several can be exactly 0. Which of those `topk` returns depends
    on the length of the row, masked keys included.
    """
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):
            module.forward = functools.partial(_forward_with_stable_topk, module)


@torch.compiler.disable
def _forward_with_stable_topk(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _StableTopk():
        return type(module).forward(module, *args, **kwargs)


class _StableTopk(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, torch.Tensor.topk):
            func = _stable_topk
        return func(*args, **(kwargs or {}))


def _stable_topk(
    scores: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    values, indices = scores.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
