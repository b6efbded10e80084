"""Splits a model's blocks over ranks with transformers' plans, and shards the rest with FSDP.

The embeddings and the head are left to FSDP, since the chunked head needs the full matrix.
Tensor parallelism: https://arxiv.org/abs/1909.08053. Experts: https://arxiv.org/abs/2006.16668
"""

import functools
import logging
import math
import re
from collections.abc import Iterator
from typing import Any

import transformers
from packaging.version import Version
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from config import Config, FsdpConfig, Layout
from picoverl import distributed
from picoverl.extensions.model_parallel.settings import key_of
from picoverl.models import sizes
from picoverl.models.recompute import blocks_of
from picoverl.models.source import ModelSource
from workers import device_mesh

Plan = dict[str, str]  # a style of splitting, such as "colwise", for each pattern of module names

_EXPERT_STYLE = "ep_dispatch_experts"  # it sends each token to the ranks of its experts


def shard(
    model: Any, layout: Layout, shards: int, fsdp: FsdpConfig, options: dict[str, Any]
) -> None:
    """Split and shard an empty model, so that each group of `shards` ranks holds one copy.

    `options` are the arguments for `fully_shard`.
    """
    experts = experts_of(model.model, layout)
    dense_mesh = device_mesh(shards // layout.tensor, layout.tensor)
    expert_mesh = None
    if experts:
        expert_ranks = layout.expert_group_size
        expert_mesh = device_mesh(math.lcm(shards, expert_ranks) // expert_ranks, expert_ranks)
    _split_blocks(model.model, layout, dense_mesh, expert_mesh)
    model.tensor_parallel_size = layout.tensor

    # FSDP wraps from the inside out.
    block_options = options | {"reshard_after_forward": fsdp.reshard_after_forward}
    for module in experts:
        _fully_shard(module, _without_inner_axis(expert_mesh), block_options)
    for block in blocks_of(model):
        _fully_shard(block, _without_inner_axis(dense_mesh), block_options)
    # The root is sharded over the tensor-parallel ranks too, and those see the same tokens.
    _fully_shard(model, device_mesh(shards, 1), options, repeats=layout.tensor)


def _split_blocks(
    model: Any, layout: Layout, dense_mesh: DeviceMesh, expert_mesh: DeviceMesh | None
) -> None:
    tensor_plan, expert_plan = _plans(model, layout)
    for layer, _ in _planned_modules(model, tensor_plan):
        vars(layer).pop("forward", None)  # forward/cpu.py's faster product takes no DTensor

    if _transformers_is_at_least("5.23"):
        from transformers.distributed.expert_parallel import apply_expert_parallelism

        tensor_plan = _with_real_names(model, tensor_plan)
        expert_plan = _with_real_names(model, expert_plan)
    else:
        from transformers.distributed.tensor_parallel import apply_expert_parallelism

    if layout.tensor > 1:
        tensor_axis = dense_mesh["inner"]
        apply_tensor_parallelism(model, tensor_axis, tensor_plan)
    else:  # no other rank has this one's tokens
        tensor_axis = _mesh_of_one_rank()
    if expert_mesh:
        for module in experts_of(model, layout):  # FSDP's backward hook can miss a view
            module.register_forward_hook(lambda _module, _inputs, output: output.clone())
        apply_expert_parallelism(model, expert_mesh["inner"], tensor_axis, expert_plan)
    # This logger would advise flattening the mesh whenever a weight is gathered in two steps.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def _transformers_is_at_least(release: str) -> bool:
    return Version(transformers.__version__) >= Version(release)


@functools.cache
def _mesh_of_one_rank() -> DeviceMesh:
    return DeviceMesh.from_group(distributed.new_group(1, 1), distributed.device().type)


def _fully_shard(module: Any, mesh: DeviceMesh, options: dict[str, Any], repeats: int = 1) -> None:
    """Shard a module whose gradient is computed `repeats` times over among the mesh's ranks."""
    fully_shard(module, mesh=mesh, **options)
    # FSDP averages over this mesh, but workers.py expects a mean over all ranks. FSDP's own
    # setting for that factor would divide twice where there is only one shard.
    factor = mesh.size() / (distributed.size() * repeats)
    if factor != 1:
        module.set_all_reduce_hook(functools.partial(Tensor.mul_, other=factor))


def _without_inner_axis(mesh: Any) -> Any:
    if "inner" not in mesh.mesh_dim_names:
        return mesh
    return mesh[mesh.mesh_dim_names[:-1]]


# Reading a model's plans


def _plans(model: Any, layout: Layout) -> tuple[Plan, Plan]:
    """Return the plans for the tensor axis and for the expert axis."""
    expert_plan: Plan = {}
    if layout.splits_blocks:
        expert_plan = _plan_for_blocks(model, "_ep_plan")
    tensor_plan: Plan = {}
    if layout.tensor > 1:
        for pattern, style in _plan_for_blocks(model, "_tp_plan").items():
            if not pattern.startswith(tuple(expert_plan)):  # an expert is never split
                # A "unit" style repeats heads that the ranks cannot share, and those are refused.
                tensor_plan[pattern] = style.removeprefix("unit_")
    return tensor_plan, expert_plan


def _plan_for_blocks(model: Any, attribute: str) -> Plan:
    plan = getattr(model, attribute, None) or {}
    return {pattern: style for pattern, style in plan.items() if ".*." in pattern}


def _planned_modules(model: Any, plan: Plan) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module that the plan names, with its style."""
    for name, module in model.named_modules():
        if style := plan.get(_pattern_of(name)):
            yield module, style


def _with_real_names(model: Any, plan: Plan) -> Plan:
    """Return the plan with an entry for each module and parameter in place of the patterns."""
    named = {}
    for module_name, module in model.named_modules():
        module_style = plan.get(_pattern_of(module_name))
        for name, _ in module.named_parameters(module_name, recurse=False):
            if style := plan.get(_pattern_of(name), module_style):
                named[name] = style
        if module_style:
            named[module_name] = module_style
    return named


def _pattern_of(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def experts_of(model: Any, layout: Layout) -> list[Any]:
    """Return the modules that the expert axis splits. Each holds all the experts of one block."""
    _, plan = _plans(model, layout)
    return [module for module, style in _planned_modules(model, plan) if style == _EXPERT_STYLE]


def routers_of(model: nn.Module) -> list[Any]:
    """Return the modules that choose each token's experts."""
    routers = []
    for module in model.modules():
        if not hasattr(module, "experts"):
            continue
        router = getattr(module, "gate", None) or getattr(module, "router", None)
        if hasattr(router, "top_k") and hasattr(router, "weight"):
            routers.append(router)
    return routers


# Checks that need the model


def problems(config: Config, role: str, model: Any) -> Iterator[str]:
    """Yield a message for each way in which the role's layout does not suit this empty model."""
    layout = config.layout(role)
    key = key_of(config, role, "expert" if layout.expert > 1 else "tensor")
    if not _transformers_is_at_least("5.19"):
        yield f"{key} needs transformers 5.19. Upgrade it."
        return
    experts = experts_of(model, layout)
    if experts:
        count = len(next(experts[0].parameters()))
        if count % layout.expert_group_size:
            yield (
                f"{key} spreads the experts over {layout.expert_group_size} ranks, which does not "
                f"divide the model's {count}. Lower it."
            )
    elif layout.expert > 1:
        name = type(model).__name__
        yield f"{key} is {layout.expert}, but {name} has no experts that can be split. Drop it."
    if layout.tensor > 1:
        yield from _tensor_problems(key_of(config, role, "tensor"), layout, model)


def _tensor_problems(key: str, layout: Layout, model: Any) -> Iterator[str]:
    ranks = layout.tensor
    plan, _ = _plans(model, layout)
    widths = []  # of the dimensions that are split
    for layer, style in _planned_modules(model, plan):
        if isinstance(layer, nn.Linear) and style.startswith("rowwise"):
            widths.append(layer.in_features)
        elif isinstance(layer, nn.Linear):
            widths.append(layer.out_features)
    if not widths or any(style.startswith("packed") for style in plan.values()):
        yield f"{key} is {ranks}, but transformers has no plan for {type(model).__name__}. Drop it."
        return

    for heads, kv_heads in sizes.head_counts(model.config.get_text_config()):
        if heads % ranks or kv_heads % ranks:
            yield (
                f"{key} ({ranks}) does not divide the model's {heads} attention heads and "
                f"{kv_heads} key-value heads. Lower it."
            )
            return
    for width in widths:
        if width % ranks:
            yield f"{key} ({ranks}) does not divide a layer of width {width}. Lower it."
            return


def adapter_problems(config: Config, policy: ModelSource) -> Iterator[str]:
    has_experts = policy.adapter and policy.adapter.config.target_parameters
    if has_experts and config.layout("actor").expert > 1:
        key = "lora_adapter_path" if config.model.lora_adapter_path else "target_parameters"
        yield (
            f"model.{key} puts an adapter on the experts, which "
            f"{key_of(config, 'actor', 'expert')} cannot split. Drop one of the two."
        )


def router_problems(config: Config, policy: ModelSource) -> Iterator[str]:
    if not routers_of(policy.empty_policy()):
        yield (
            f"router_replay.mode is {config.router_replay_mode}, but {policy.path} has no routers "
            "of experts. Drop it."
        )
