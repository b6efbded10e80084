"""Tensor and expert parallelism inside the blocks, by the plans of transformers' models.

The embeddings and the head are left to FSDP, since the chunked head wants the whole matrix.
Tensor parallelism: https://arxiv.org/abs/1909.08053. Experts: https://arxiv.org/abs/2006.16668
"""

import logging
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from picoverl.extensions.model_parallel import settings
from picoverl.extensions.model_parallel.settings import Layout

_EXPERTS = "ep_dispatch_experts"  # the style that sends each token to its experts' ranks


def plans(model: Any, layout: Layout) -> tuple[dict[str, str], dict[str, str]]:
    """The styles for the tensor axis and for the expert axis, by patterns of names."""

    def in_blocks(name: str) -> dict[str, str]:
        return {k: x for k, x in (getattr(model, name, None) or {}).items() if ".*." in k}

    for_experts = in_blocks("_ep_plan") if layout.ranks_for_experts > 1 else {}
    for_tensors = in_blocks("_tp_plan") if layout.tensor > 1 else {}
    taken = tuple(for_experts)
    return {k: x for k, x in for_tensors.items() if not k.startswith(taken)}, for_experts


def _modules(model: Any, plan: dict[str, str]) -> Iterator[tuple[nn.Module, str]]:
    for name, module in model.named_modules():
        if style := plan.get(re.sub(r"\.\d+\.", ".*.", name)):
            yield module, style


def experts_of(model: Any, layout: Layout) -> list[Any]:
    """The modules that the expert axis splits."""
    return [each for each, style in _modules(model, plans(model, layout)[1]) if style == _EXPERTS]


def routers_of(model: nn.Module) -> list[Any]:
    blocks = (each for each in model.modules() if hasattr(each, "experts"))
    found = (getattr(each, "gate", None) or getattr(each, "router", None) for each in blocks)
    return [each for each in found if hasattr(each, "top_k") and hasattr(each, "weight")]


def apply(model: Any, layout: Layout, tensor: DeviceMesh | None, expert: DeviceMesh | None) -> None:
    from transformers.distributed import tensor_parallel

    for_tensors, for_experts = plans(model, layout)
    for layer, _ in _modules(model, for_tensors):
        vars(layer).pop("forward", None)  # a CPU's faster product takes no DTensor
    if tensor:
        tensor_parallel.apply_tensor_parallelism(model, tensor, for_tensors)
    # It would advise flattening the mesh, whenever a weight is gathered in two steps.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    for module in experts_of(model, layout):  # FSDP's backward hook can miss a view
        module.register_forward_hook(lambda _module, _inputs, output: output.clone())
    if expert:
        tensor_parallel.apply_expert_parallelism(model, expert, tensor, for_experts)


def problems(config: object, role: str, model: Any) -> Iterator[str]:
    """Whether the role's layout fits this empty model."""
    layout, name = layouts.of(config, role), type(model).__name__
    if layout.ranks_for_experts == 1:
        return
    key = layouts.key_of(config, role, "expert" if layout.expert > 1 else "tensor")
    try:
        from transformers.distributed.tensor_parallel import apply_expert_parallelism  # noqa: F401
    except ImportError:
        yield f"{key} needs transformers 5.19. Upgrade it."
        return
    experts = experts_of(model, layout)
    if layout.expert > 1 and not experts:
        yield f"{key} is {layout.expert}, but {name} has no experts that can be split. Drop it."
    if experts and (count := len(next(experts[0].parameters()))) % layout.ranks_for_experts:
        yield (
            f"{key} spreads the experts over {layout.ranks_for_experts} ranks, which does not "
            f"divide the model's {count}. Lower it."
        )
    if layout.tensor == 1:
        return
    key, plan = layouts.key_of(config, role, "tensor"), plans(model, layout)[0]
    text = model.config.get_text_config()
    heads = getattr(text, "num_attention_heads", layout.tensor)
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    widths = [
        layer.in_features if style.startswith("rowwise") else layer.out_features
        for layer, style in _modules(model, plan)
        if isinstance(layer, nn.Linear)
    ]
    if not widths or any(style.startswith("packed") for style in plan.values()):
        yield f"{key} is {layout.tensor}, but transformers has no plan for {name}. Drop it."
    elif heads % layout.tensor or kv_heads % layout.tensor:
        yield (
            f"{key} ({layout.tensor}) does not divide the model's {heads} attention heads and "
            f"{kv_heads} key-value heads. Lower it."
        )
    elif odd := [width for width in widths if width % layout.tensor]:
        yield f"{key} ({layout.tensor}) does not divide a layer of width {odd[0]}. Lower it."
