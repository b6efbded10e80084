"""Keeping tensors in host memory while the device has no use for them.

Both kinds copy for real on a CPU too. That saves nothing there, but it is one code path.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _host_buffer(like: torch.UntypedStorage) -> torch.UntypedStorage:
    """Pinned for a GPU, which then copies several times as fast."""
    is_pinned = like.device.type == "cuda"
    return torch.empty(like.nbytes(), dtype=torch.uint8, pin_memory=is_pinned).untyped_storage()


class Offload:
    """Tensors that are on the device only inside `on_device`.

    Their storage is emptied and refilled in place, so references to them stay good. The host's
    buffers are kept for the next time, and so are those of the `previous` that this replaces.
    """

    def __init__(self, tensors: Iterable[Tensor] = (), previous: "Offload | None" = None) -> None:
        self.storages = {local(tensor).untyped_storage() for tensor in tensors}
        self.on_host: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self.spare: dict[int, list[torch.UntypedStorage]] = previous.spare if previous else {}
        self._leave()

    def _leave(self) -> None:
        for storage in self.storages:
            spare = self.spare.get(storage.nbytes())
            self.on_host[storage] = spare.pop() if spare else _host_buffer(storage)
            self.on_host[storage].copy_(storage)
            storage.resize_(0)

    def fetch(self) -> None:
        for storage, copy in self.on_host.items():
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
        self.forget()

    def forget(self) -> None:
        """What the host holds is no longer wanted, but its buffers will be."""
        for copy in self.on_host.values():
            self.spare.setdefault(copy.nbytes(), []).append(copy)
        self.on_host.clear()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        if not self.on_host:  # there are none, or an outer block has fetched them
            yield
            return
        self.fetch()
        try:
            yield
        finally:
            self._leave()

    @torch.no_grad()
    def with_offloaded_views(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Stand-ins for those that are away, through which they can be read and written."""
        found: dict[int, Tensor] = {}  # by identity, so that tied tensors stay tied
        for tensor in tensors.values():
            shard = local(tensor)
            found[id(tensor)] = tensor
            if (copy := self.on_host.get(shard.untyped_storage())) is not None:
                found[id(tensor)] = stand_in = torch.empty_like(tensor, device="cpu")
                inner = stand_in.to_local() if isinstance(stand_in, DTensor) else stand_in
                inner.set_(copy, shard.storage_offset(), shard.shape, shard.stride())
        return {name: found[id(tensor)] for name, tensor in tensors.items()}


def with_activations_on_host(forward: Callable[..., Any]) -> Callable[..., Any]:
    """What `forward` keeps for the backward pass waits in host memory."""

    def offloading(*arguments: Any, **options: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(_send_away, _fetch):
            return forward(*arguments, **options)

    return offloading


def _send_away(tensor: Tensor) -> tuple[Tensor, torch.device]:
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    if is_weight or not tensor.requires_grad:  # FSDP's to free, or shared by all the blocks
        return tensor.detach(), tensor.device
    copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor.detach(), non_blocking=True), tensor.device


def _fetch(kept: tuple[Tensor, torch.device]) -> Tensor:
    return kept[0].to(kept[1], non_blocking=True)
