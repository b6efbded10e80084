"""The parts of a DTensor that this rank holds. workers.py does the sharding itself."""

import math

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from picoverl import distributed


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard, which shares its memory with `tensor`."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor


def local_part(full: Tensor, sharded: Tensor) -> Tensor:
    """Return the part of `full` that this rank would hold if it were sharded like `sharded`."""
    for dim, ranks, rank in _splits(sharded):
        chunk = math.ceil(full.shape[dim] / ranks)  # as in torch.chunk, the last may get nothing
        full = full.tensor_split([chunk * rank, chunk * (rank + 1)], dim)[1]
    return full


def replicas_of(tensor: Tensor) -> int:
    """Return the number of ranks that hold the same shard as this one, counting this one."""
    replicas = distributed.size()
    for _, ranks, _ in _splits(tensor):
        replicas //= ranks
    return replicas


def _splits(tensor: Tensor) -> list[tuple[int, int, int]]:
    """Return (tensor dimension, axis size, rank on the axis) for each mesh axis that shards it."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    plain, strided = [], []
    for axis, placement in enumerate(tensor.placements):
        if not hasattr(placement, "dim"):  # it is replicated along this axis
            continue
        split = (placement.dim, mesh.size(axis), mesh.get_local_rank(axis))
        if type(placement) is Shard:
            plain.append(split)
        else:  # FSDP's "strided" shard splits what tensor parallelism has split already
            strided.append(split)
    return plain + strided
