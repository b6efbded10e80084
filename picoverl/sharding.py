"""FSDP2: wrapping a model, and the few things that must know that its tensors are shards."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from picoverl import distributed


@functools.cache
def _mesh(replicate: bool) -> DeviceMesh:
    """Replication is sharding over groups of one rank, so both engines are the same code."""
    device_type, ranks = distributed.device().type, distributed.size()
    if replicate and ranks > 1:
        return init_device_mesh(device_type, (ranks, 1), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(device_type, (ranks,), mesh_dim_names=("shard",))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The transformer blocks: the members of the outermost module lists."""
    blocks: list[nn.Module] = []
    for child in model.children():
        blocks += list(child) if isinstance(child, nn.ModuleList) else blocks_of(child)
    return blocks


def shard(
    model: nn.Module,
    engine: str,
    dtype: torch.dtype,
    frozen: bool = False,
    recompute_activations: bool = False,
) -> Any:
    """Spread a float32 model over the ranks, to compute in `dtype`."""
    if frozen:
        model.requires_grad_(False)
        for parameter in model.parameters():  # needs no masters; buffers keep their precision
            parameter.data = parameter.data.to(dtype)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    mesh = _mesh(replicate=engine == "ddp")
    for block in blocks_of(model):
        if recompute_activations:
            # transformers' own switch works only in train mode, which would turn dropout on.
            block.forward = functools.partial(
                checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
            )
        fully_shard(block, mesh=mesh, mp_policy=policy)
    # The root takes what is left, so that tied embeddings stay one parameter.
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensors(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The state dict, gathered a tensor at a time. Every rank must run it to its end."""
    state = model.state_dict(keep_vars=True)
    last_name = {id(tensor): name for name, tensor in state.items()}
    tied: dict[int, Tensor] = {}
    for name, tensor in state.items():
        if id(tensor) in tied:
            full = tied.pop(id(tensor))
        elif isinstance(tensor, DTensor):
            full = cast(DTensor, tensor.detach().to(dtype)).full_tensor()
        else:
            full = tensor  # a buffer
        if name != last_name[id(tensor)]:
            tied[id(tensor)] = full
        yield name, full


@torch.no_grad()
def clip_gradients(parameters: list[nn.Parameter], limit: float) -> float:
    """Clip by the norm of the whole gradient, and return that norm: the same on every rank.

    A parameter without a gradient gets zeros, so that Adam steps it as if nothing was skipped.
    """
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(local(parameter.grad))
    # Row by row, because a float32 sum over a whole embedding table loses digits.
    squares = [torch.linalg.vector_norm(each, dim=-1).double().square().sum() for each in gradients]
    first = parameters[0]
    assert isinstance(first, DTensor)
    replicas = distributed.size() // first.device_mesh.size(-1)
    norm = float((distributed.total(torch.stack(squares).sum().cpu()) / replicas).sqrt())
    if norm > limit:
        torch._foreach_mul_(gradients, limit / (norm + 1e-6))
    return norm


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The live weights and Adam state by name. Loading into these tensors restores them."""
    state: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        adam = optimizer.state[parameter]
        if not adam:  # torch's own helper would make this state by taking a step
            adam["step"] = torch.zeros((), device=parameter.device)
            adam["exp_avg"] = torch.zeros_like(parameter)
            adam["exp_avg_sq"] = torch.zeros_like(parameter)
        state[f"weight/{name}"] = parameter.detach()
        state[f"step/{name}"] = adam["step"].view(1)
        state[f"exp_avg/{name}"] = adam["exp_avg"]
        state[f"exp_avg_sq/{name}"] = adam["exp_avg_sq"]
    persistent = model.state_dict()
    buffers = {name: each for name, each in model.named_buffers() if name in persistent}
    return state | {f"weight/{name}": buffer for name, buffer in buffers.items()}
