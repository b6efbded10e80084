"""FSDP2: wrapping a model, and the few things that must know that its tensors are shards."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Replicate, Shard

from picoverl import distributed
from picoverl.extensions.model_parallel import sharding
from picoverl.models import wrappers
from picoverl.models.offload import Offload, local, with_activations_on_host
from picoverl.models.one_rank import InPlace
from picoverl.models.recompute import Recomputation
from picoverl.models.weight_files import Weights
from picoverl.extensions.model_parallel import settings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config
    from config import CriticModelConfig
    from config import FsdpConfig
    from config import ModelConfig




def shard_count(model_engine: str, fsdp_size: int, ranks: int) -> int:
    """Replication is sharding over groups of one rank, so every layout is the same code."""
    if model_engine == "ddp":
        return 1
    return min(fsdp_size, ranks) if fsdp_size > 0 else ranks


@functools.cache
def _mesh(shards: int, inner: int) -> DeviceMesh:
    """Its axes are "replicate", "shard", and "inner" for tensors or experts, as needed."""
    device_type, replicas = distributed.device().type, distributed.size() // (shards * inner)
    if replicas == inner == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))
    axes = {"replicate": (replicas, shards * inner), "shard": (shards, inner), "inner": (inner, 1)}
    axes = {name: each for name, each in axes.items() if each[0] > 1 or name == "shard"}
    # Groups that torch made would not have the run's time-out.
    groups = [distributed.new_group(*each) for each in axes.values()]
    ranks = torch.arange(distributed.size()).view([size for size, _ in axes.values()])
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=tuple(axes))


def spread(config: Config, fsdp: FsdpConfig, role: str, ranks: int) -> int:
    """The ranks that hold one copy of the model between them."""
    layout = layouts.of(config, role)
    others = max(1, ranks // (layout.tensor * layout.replicate))
    return layout.tensor * math.gcd(
        others, shard_count(config.model_engine, fsdp.fsdp_size, others)
    )


def _units(model: Any, layout: layouts.Layout, holders: int) -> list[tuple[Any, DeviceMesh, int]]:
    """Splits the blocks as the layout says. Gives what FSDP wraps, from the inside out.

    Each comes with its mesh, and the number of that mesh's ranks that see the same tokens.
    """
    experts = sharding.experts_of(model.model, layout) if layout.ranks_for_experts > 1 else []
    ep, tp = layout.ranks_for_experts, layout.tensor
    dense = _mesh(holders // tp, tp)
    sparse = _mesh(math.lcm(holders, ep) // ep, ep) if experts else None
    if experts or tp > 1:
        sharding.apply(
            model.model, layout, dense["inner"] if tp > 1 else None, sparse and sparse["inner"]
        )

    def outer(mesh: Any) -> DeviceMesh:
        names = tuple(name for name in mesh.mesh_dim_names if name != "inner")
        return cast(DeviceMesh, mesh if names == mesh.mesh_dim_names else mesh[names])

    units = [(each, outer(sparse), 1) for each in experts]
    units += [(block, outer(dense), 1) for block in blocks_of(model)]
    # The root takes what is left, so that tied embeddings stay one parameter.
    return [*units, (model, _mesh(holders, 1), tp)]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The transformer blocks: the members of the outermost module lists.

    A tower's are not among them. Ranks run it unequally often, so it goes with the root.
    """
    blocks: list[nn.Module] = []
    for child in (each for each in model.children() if not hasattr(each, "tower_name")):
        blocks += list(child) if isinstance(child, nn.ModuleList) else blocks_of(child)
    return blocks


def wrap_blocks(model: Any, cfg: ModelConfig | CriticModelConfig, compiled: bool) -> None:
    blocks = blocks_of(model)
    for block in blocks if compiled else ():
        block.forward = torch.compile(block.forward, dynamic=True)
    if cfg.enable_gradient_checkpointing:
        model.recomputation = Recomputation(blocks, can_keep_products=not compiled)
        for tower in wrappers.towers_of(model):
            Recomputation(blocks_of(tower), can_keep_products=False)
    for block in blocks if cfg.enable_activation_offload else ():
        block.forward = with_activations_on_host(block.forward)


def shard(
    model: Any, weights: Weights, config: Config, fsdp: FsdpConfig, role: str = ""
) -> Offload:
    """Spread an empty model over the ranks, and fill each rank's shards from `weights`.

    `fsdp` is the model's own section of `config`. Use the model inside the result's `on_device`.
    """
    device, dtype = distributed.device(), distributed.dtype_of(config.model.dtype)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32),
        "offload_policy": offload if fsdp.offload_policy else OffloadPolicy(),
    }
    layout, holders = layouts.of(config, role), spread(config, fsdp, role, distributed.size())
    for module, mesh, repeats in _units(model, layout, holders):
        is_root = module is model
        reshards = None if is_root else fsdp.reshard_after_forward
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards, **options)
        # FSDP's mean is over this mesh, and must be over all ranks. Its own setting for that
        # would divide twice where there is one shard.
        if (factor := mesh.size() / (distributed.size() * repeats)) != 1:
            module.set_all_reduce_hook(functools.partial(Tensor.mul_, other=factor))
    model.tensor_parallel_size = layout.tensor
    blocks: list[Any] = blocks_of(model)
    if fsdp.forward_prefetch:
        for block, following in zip(blocks, blocks[1:], strict=False):
            block.set_modules_to_forward_prefetch([following])

    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device="cpu" if fsdp.offload_policy else device)
    for name, buffer in buffers.items():  # to_empty wipes them, and most are in no file
        owner, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(owner), own_name, buffer.to(device))
    _fill(model, weights)
    needs_no_cast = all(each.dtype == dtype for each in model.parameters())
    if distributed.size() == 1 and needs_no_cast and not fsdp.offload_policy:
        model.in_place = InPlace(model)
    return Offload(model.parameters() if fsdp.param_offload and not fsdp.offload_policy else ())


def _cuts(tensor: Tensor) -> list[tuple[int, int, int]]:
    """For each mesh axis that shards it: the dimension, the ranks, and this rank's place."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    # Where FSDP cuts what tensor parallelism has cut, its axis is "strided", and cuts second.
    in_order = sorted(enumerate(tensor.placements), key=lambda each: type(each[1]) is not Shard)
    return [
        (placement.dim, mesh.size(axis), mesh.get_local_rank(axis))
        for axis, placement in in_order
        if hasattr(placement, "dim")
    ]


def local_part(whole: Tensor, sharded: Tensor) -> Tensor:
    """What this rank would hold of `whole`, if that were sharded alike."""
    for dim, ranks, rank in _cuts(sharded):  # as torch.chunk cuts, so the last may get nothing
        share = -(-whole.shape[dim] // ranks)
        whole = whole.tensor_split([share * rank, share * (rank + 1)], dim)[1]
    return whole


@torch.no_grad()
def _fill(model: nn.Module, weights: Weights) -> None:
    state = model.state_dict(keep_vars=True)
    unfilled = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, whole in weights:
        target = state[name]
        local(target).copy_(local_part(whole, target))
        unfilled.pop(id(target), None)
    if unfilled:
        raise RuntimeError(f"There are no values for {sorted(unfilled.values())}.")


def store_frozen_as(model: nn.Module, dtype: torch.dtype) -> None:
    """A frozen weight needs no float32 master. Buffers keep their precision."""
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def reshard(model: nn.Module) -> None:
    """Drop what FSDP keeps gathered after a forward pass: a later update would leave it stale."""
    if in_place := getattr(model, "in_place", None):
        return in_place.reshard()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def full_tensors(state: dict[str, Tensor], dtype: torch.dtype | None = None) -> Weights:
    """Gathered on the device, a tensor at a time. Every rank must run it to its end.

    On a GPU, the next tensor travels while the caller works on this one.
    """
    started = itertools.chain(_start_gathering(state, dtype), [None])
    for current, _following in itertools.pairwise(started):
        assert current is not None
        name, full = current
        yield name, full.wait() if isinstance(full, AsyncCollectiveTensor) else full


def _start_gathering(state: dict[str, Tensor], dtype: torch.dtype | None) -> Weights:
    last_name = {id(tensor): name for name, tensor in state.items()}
    tied: dict[int, Tensor] = {}
    for name, tensor in state.items():
        if id(tensor) in tied:
            full = tied.pop(id(tensor))
        elif isinstance(tensor, DTensor):
            shard = cast(DTensor, tensor.detach().to(distributed.device(), dtype))
            everywhere = [Replicate()] * shard.device_mesh.ndim
            # Not over gloo, where the asynchronous form can crash.
            full = shard.redistribute(placements=everywhere, async_op=shard.is_cuda).to_local()
        else:
            full = tensor  # a buffer
        if name != last_name[id(tensor)]:
            tied[id(tensor)] = full
        yield name, full


def _replicas(parameter: Tensor) -> int:
    return distributed.size() // math.prod(ranks for _, ranks, _ in _cuts(parameter))


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    """A missing one becomes zeros, so that the optimizer steps as if nothing had been skipped."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(local(parameter.grad))
    return gradients


def reserve_gradients(parameters: list[nn.Parameter]) -> None:
    """Made in the midst of the activations, they would leave the memory full of gaps."""
    # With replicas, FSDP adds them up in buffers of its own.
    _gradients([each for each in parameters if _replicas(each) == 1])


@torch.no_grad()
def clip_gradients(parameters: list[nn.Parameter], limit: float) -> float:
    """Clip by the norm of the whole gradient, and return that norm: the same on every rank."""
    gradients = _gradients(parameters)
    # Row by row, because a float32 sum over a whole embedding table loses digits.
    squares = [
        torch.linalg.vector_norm(gradient, dim=-1).double().square().sum() / _replicas(parameter)
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]
    norm = float(distributed.total(torch.stack(squares).sum().cpu()).sqrt())
    if norm > limit:
        torch._foreach_mul_(gradients, limit / (norm + 1e-6))
    return norm
