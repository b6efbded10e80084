"""Splits the ranks into those that train and those that generate, and carries things between them.

Each side gets a default process group of its own, so FSDP, vLLM and all else see only that side.
Weights and samples travel by collectives. The store only says when there is something to fetch.
"""

import functools
import pickle
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from picoverl import distributed, interrupt
from picoverl.models.weight_files import Weights

POLL_SECONDS = 0.005


class Bridge:
    """Its members are the first training rank, and then all the generating ones."""

    def __init__(self, generators: int) -> None:
        trainers, rank = distributed.size() - generators, distributed.rank()
        store = dist.PrefixStore("sides", dist.distributed_c10d._get_default_store())
        self.store = dist.PrefixStore("news", store)
        self.is_generator = rank >= trainers
        self.is_member, self.jobs = self.is_generator or rank == 0, 0
        place = rank - trainers if self.is_generator else rank
        side = dist.PrefixStore(f"side {self.is_generator}", store)
        distributed.restart_with(side, place, generators if self.is_generator else trainers)
        if self.is_member:
            members = (place + 1 if self.is_generator else 0, generators + 1)
            self.host = distributed.standalone_group(dist.PrefixStore("host", store), *members, "cpu")
            kind = distributed.device().type
            self.device = distributed.standalone_group(dist.PrefixStore("device", store), *members, kind)

    def share(self, value: Any, source: int) -> Any:
        """From one member to all. The others give None."""
        data = bytearray(pickle.dumps(value))
        size = torch.tensor([len(data)])
        self.host.broadcast(size, source).wait()
        data = data if self.host.rank() == source else bytearray(int(size))
        self.host.broadcast(torch.frombuffer(data, dtype=torch.uint8), source).wait()
        return value if self.host.rank() == source else pickle.loads(data)

    def send_weights(self, weights: Weights) -> None:
        """All training ranks call it, since each helps to gather them."""
        for name, tensor in weights:
            if self.is_member:
                self.share((name, tensor.shape, tensor.dtype), 0)
                self.device.broadcast(tensor.to(distributed.device()).contiguous(), 0).wait()
        if self.is_member:
            self.share(None, 0)

    def receive_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        while header := self.share(None, 0):
            name, shape, dtype = header
            tensor = torch.empty(shape, dtype=dtype, device=distributed.device())
            self.device.broadcast(tensor, 0).wait()
            yield name, tensor

    def announce(self, news: str) -> None:
        if distributed.rank() == 0:
            self.store.set(news, "")

    def wait_for(self, *news: str) -> str:
        """The first that is there. A signal ends the wait."""

        def look() -> str | None:
            return next((each for each in news if self.store.check([each])), None)

        while not (found := distributed.on_first_rank(look)):
            interrupt.check()
            time.sleep(POLL_SECONDS)
        return found


@functools.cache
def bridge(generators: int) -> Bridge:
    """The ranks stay split, for the next run of a sweep."""
    return Bridge(generators)
