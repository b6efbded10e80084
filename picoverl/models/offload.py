"""Keeps weights, optimizer state or activations in host memory while the device does not need them.

The copies are made on a CPU too. That saves nothing there, but both devices share one code path.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor

from picoverl.models.shards import local

ALIGNMENT = 64  # bytes; of each buffer in its slab


class Offload:
    """Tensors that are on the device only inside `on_device`.

    Their storage is emptied and refilled in place, so references to them stay valid. Host buffers
    are slow to allocate and are reused, including those of a `previous` that this one replaces.
    """

    def __init__(self, tensors: Iterable[Tensor] = (), previous: "Offload | None" = None) -> None:
        self.storages = {local(tensor).untyped_storage() for tensor in tensors}
        self.on_host: dict[UntypedStorage, UntypedStorage] = {}  # a device storage's host copy
        self.free_buffers: dict[int, list[UntypedStorage]] = {}  # by size in bytes
        if previous:
            self.free_buffers = previous.free_buffers
        self._move_to_host()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        if not self.on_host:  # there are no tensors, or an outer block has fetched them
            yield
            return
        self.fetch()
        try:
            yield
        finally:
            self._move_to_host()

    def fetch(self) -> None:
        """Move the tensors back to the device."""
        for storage, host_copy in self.on_host.items():
            storage.resize_(host_copy.nbytes())
            storage.copy_(host_copy)
        self.discard_host_copies()

    def discard_host_copies(self) -> None:
        """Drop the values that are on the host, and keep their buffers for reuse."""
        for host_copy in self.on_host.values():
            self.free_buffers.setdefault(host_copy.nbytes(), []).append(host_copy)
        self.on_host.clear()

    def _move_to_host(self) -> None:
        without_buffer = []
        buffers = {}
        for storage in self.storages:
            if free := self.free_buffers.get(storage.nbytes()):
                buffers[storage] = free.pop()
            else:
                without_buffer.append(storage)
        buffers.update(zip(without_buffer, _host_buffers(without_buffer), strict=True))

        for storage, host_copy in buffers.items():
            host_copy.copy_(storage)
            self.on_host[storage] = host_copy
            storage.resize_(0)

    def with_offloaded_views(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Replace each offloaded tensor with a view of its host copy. Tied tensors stay tied."""
        views = {id(tensor): self.view(tensor) for tensor in tensors.values()}
        return {name: views[id(tensor)] for name, tensor in tensors.items()}

    @torch.no_grad()
    def view(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or a view of its host copy if it is offloaded, to read or to write."""
        shard = local(tensor)
        host_copy = self.on_host.get(shard.untyped_storage())
        if host_copy is None:
            return tensor
        view = torch.empty_like(tensor, device="cpu")
        view_shard = view.to_local() if isinstance(view, DTensor) else view
        view_shard.set_(host_copy, shard.storage_offset(), shard.shape, shard.stride())
        return view


def pinned_size(size: int) -> int:
    """Return the bytes that torch pins for a tensor of this many: the next power of two."""
    return 1 << (max(size, 1) - 1).bit_length()


def _host_buffers(storages: Sequence[UntypedStorage]) -> list[UntypedStorage]:
    """Return a buffer for each storage, cut from a few slabs whose sizes torch does not round up.

    The largest go first, each into the first slab with room. A new slab is the largest power of two
    that the remaining buffers can fill.
    """
    is_pinned = any(storage.device.type == "cuda" for storage in storages)  # that copies faster
    aligned = [-(-storage.nbytes() // ALIGNMENT) * ALIGNMENT for storage in storages]
    remaining = sum(aligned)
    free_ends: list[Tensor] = []  # what is left of each slab
    buffers: dict[int, UntypedStorage] = {}
    for index in sorted(range(len(storages)), key=aligned.__getitem__, reverse=True):
        size = aligned[index]
        slab = next((n for n, end in enumerate(free_ends) if len(end) >= size), len(free_ends))
        if slab == len(free_ends):
            slab_size = max(pinned_size(size), pinned_size(remaining + 1) // 2)
            free_ends.append(torch.empty(slab_size, dtype=torch.uint8, pin_memory=is_pinned))
        end = free_ends[slab]
        start = end.storage_offset()
        buffers[index] = end.untyped_storage()[start : start + storages[index].nbytes()]
        free_ends[slab] = end[size:]
        remaining -= size
    return [buffers[index] for index in range(len(storages))]


def with_activations_on_host(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `forward` so that the tensors it saves for the backward pass wait in host memory."""

    def offloading(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(_send_away, _fetch):
            return forward(*args, **kwargs)

    return offloading


def _send_away(tensor: Tensor) -> tuple[Tensor, torch.device]:
    # FSDP frees the weights itself, and all blocks share the tensors that have no gradient.
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    if is_weight or not tensor.requires_grad:
        return tensor.detach(), tensor.device
    host_copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    host_copy.copy_(tensor.detach(), non_blocking=True)
    return host_copy, tensor.device


def _fetch(saved: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = saved
    return tensor.to(device, non_blocking=True)
