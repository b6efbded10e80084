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


class Offload:
    """Tensors that are on the device only inside `on_device`.

    Their storage is emptied and refilled in place, so references to them stay good.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.storages = {local(tensor).untyped_storage() for tensor in tensors}
        self.on_host: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._leave()

    def _leave(self) -> None:
        for storage in self.storages:
            self.on_host[storage] = torch.UntypedStorage(storage.nbytes())
            self.on_host[storage].copy_(storage)
            storage.resize_(0)

    def fetch(self) -> None:
        while self.on_host:
            storage, copy = self.on_host.popitem()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)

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
    def wherever_they_are(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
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
