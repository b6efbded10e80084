"""Splits the ranks into those that train and those that generate, and connects the two sides.

Each side gets its own default process group, so FSDP, vLLM and the rest see only that side.
Weights and samples travel by collectives. Flags in torch's store say when to start a collective,
so that neither side is blocked in one while the other works.
"""

import functools
import pickle
import time
from typing import Any

import torch
import torch.distributed as dist

from picoverl import distributed, interrupt
from picoverl.models.weight_files import Weights

POLL_SECONDS = 0.005
# The members of the bridge are the first training rank and then all the generating ranks.
TRAINER, FIRST_GENERATOR = 0, 1


class Bridge:
    def __init__(self, generators: int) -> None:
        rank = distributed.rank()
        trainers = distributed.size() - generators
        self.is_generator = rank >= trainers
        self.is_member = self.is_generator or rank == 0
        self.job_number = 0  # both sides count the jobs, and name their flags by the count

        store = dist.PrefixStore("bridge", dist.distributed_c10d._get_default_store())
        self.flags = dist.PrefixStore("flags", store)
        if self.is_generator:
            side_store = dist.PrefixStore("generators", store)
            distributed.restart_with(side_store, rank - trainers, generators)
            member = FIRST_GENERATOR + rank - trainers
        else:
            distributed.restart_with(dist.PrefixStore("trainers", store), rank, trainers)
            member = TRAINER

        if self.is_member:
            members = 1 + generators
            host_store = dist.PrefixStore("host", store)
            self.host_group = distributed.standalone_group(host_store, member, members, "cpu")
            self.device_group = distributed.standalone_group(
                dist.PrefixStore("device", store), member, members, distributed.device().type
            )

    def broadcast(self, value: Any, source: int) -> Any:
        """Return the source member's value on every member."""
        is_source = self.host_group.rank() == source
        data = bytearray(pickle.dumps(value))
        size = torch.tensor([len(data)])
        self.host_group.broadcast(size, source).wait()
        if not is_source:
            data = bytearray(int(size))
        self.host_group.broadcast(torch.frombuffer(data, dtype=torch.uint8), source).wait()
        if is_source:
            return value
        return pickle.loads(data)

    def send_weights(self, weights: Weights) -> None:
        """Send the weights. All training ranks must call this, since they gather them together."""
        for name, tensor in weights:
            if self.is_member:
                self.broadcast((name, tensor.shape, tensor.dtype), TRAINER)
                tensor = tensor.to(distributed.device()).contiguous()
                self.device_group.broadcast(tensor, TRAINER).wait()
        if self.is_member:
            self.broadcast(None, TRAINER)

    def receive_weights(self) -> Weights:
        while True:
            header = self.broadcast(None, TRAINER)
            if header is None:
                return
            name, shape, dtype = header
            tensor = torch.empty(shape, dtype=dtype, device=distributed.device())
            self.device_group.broadcast(tensor, TRAINER).wait()
            yield name, tensor

    def set_flag(self, flag: str) -> None:
        if distributed.rank() == 0:
            self.flags.set(flag, "")

    def has_flag(self, flag: str) -> bool:
        return self.flags.check([flag])

    def wait_for(self, *flags: str) -> str:
        """Wait until one of these flags is set, and return it. A signal ends the wait."""
        while True:
            found = distributed.on_first_rank(lambda: list(filter(self.has_flag, flags)))
            if found:
                return found[0]
            interrupt.check()
            time.sleep(POLL_SECONDS)


@functools.cache
def connect(generators: int) -> Bridge:
    """Split the ranks, once. They stay split for the later runs of a sweep."""
    return Bridge(generators)
