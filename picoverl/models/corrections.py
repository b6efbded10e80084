"""Corrects the few layers of transformers that would not serve an engine and a trainer alike.

An engine computes each token before the later ones exist, and the trainer computes it together
with them. So no output may depend on the length of its sequence.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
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


# Single layers

# These multiply their input by a buffer or a state that stays float32 in any compute type.
_MIXING_TYPES = (".MiniMaxLightningAttention", ".xLSTMLayer", ".modeling_openai.Attention")


def apply_to_layers(model: nn.Module) -> None:
    for module in model.modules():
        kind = f"{type(module).__module__}.{type(module).__name__}"
        if kind.endswith("Indexer"):
            module.forward = functools.partial(_forward_with_stable_topk, module)
        elif kind.endswith(_MIXING_TYPES):
            module.forward = functools.partial(_forward_with_autocast, module)


def _forward_with_autocast(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    weight = next(module.parameters())
    with torch.autocast(weight.device.type, weight.dtype, enabled=weight.dtype != torch.float32):
        return type(module).forward(module, *args, **kwargs)


@torch.compiler.disable
def _forward_with_stable_topk(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run an indexer of sparse attention so that it picks the first of keys with equal scores.

    Its scores come from a ReLU, so several can be exactly 0. Which of those `topk` returns depends
    on the length of the row, masked keys included. https://arxiv.org/abs/2512.02556
    """
    with _StableTopk():
        return type(module).forward(module, *args, **kwargs)


class _StableTopk(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk):
            func = _stable_topk
        return func(*args, **(kwargs or {}))


def _stable_topk(
    scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    values, indices = scores.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))
