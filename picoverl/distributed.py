"""The process group, and the few ways in which ranks share work."""

import functools
import hashlib
import itertools
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from picoverl.errors import ConfigError

T = TypeVar("T")


def launched() -> tuple[int, int]:
    """The machines, and the ranks on each, that torchrun started. Plain python is one rank."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return int(os.environ.get("WORLD_SIZE", "1")) // per_node, per_node


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def dtype_of(name: str) -> torch.dtype:
    """`auto` asks the hardware, since emulated bfloat16 is several times slower than float32."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if torch.cuda.is_available():
        is_native = torch.cuda.get_device_capability(device())[0] >= 8
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def start(timeout_seconds: int) -> None:
    if dist.is_initialized():
        return
    nodes, per_node = launched()
    if nodes == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    backend = "gloo"
    if torch.cuda.is_available():
        if per_node > torch.cuda.device_count():
            raise ConfigError(
                f"torchrun started {per_node} ranks on {torch.cuda.device_count()} GPUs. "
                "Lower --nproc_per_node."
            )
        torch.cuda.set_device(device())
        backend = "cpu:gloo,cuda:nccl"  # the batch travels between hosts, weights between GPUs
    timeout = timedelta(seconds=timeout_seconds)
    if nodes * per_node > 1:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_name_of_this_attempt(store, rank, size, timeout_seconds), store)
    else:
        store, rank, size = dist.HashStore(), 0, 1
        os.environ.setdefault("RANK", "0")  # vLLM reads these two
        os.environ.setdefault("LOCAL_RANK", "0")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _name_of_this_attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """torchrun's store outlives a restart, with the addresses of the dead ranks still in it.

    Its count of restarts differs between machines, so the ranks ask rank 0 for a fresh name.
    """
    if rank > 0:
        name = store.get(f"answer {store.add('questions', 1)}").decode()
        store.add(f"present {name}", 1)
        return name
    name, answered = f"attempt {store.add('attempts', 1)}", 0
    deadline = time.monotonic() + patience
    while store.add(f"present {name}", 0) < size - 1:
        if answered < store.add("questions", 0):
            answered += 1
            store.set(f"answer {answered}", name)
        elif time.monotonic() > deadline:
            raise TimeoutError("Not every rank has started. See trainer.nccl_timeout.")
        else:
            time.sleep(0.01)
    return name


@contextmanager
def ending_together() -> Iterator[None]:
    """Around a whole program: the ranks leave together, or else one's crash ends them all."""
    try:
        yield
    except Exception:
        if size() == 1:
            raise
        # An orderly exit would close the process groups, and so wait for the other ranks.
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    else:
        total(torch.zeros(1))
    finally:
        # gloo's threads need the GIL to let go of a finished collective's tensors. One that asks
        # for it while Python is shutting down aborts the process, and they cannot be joined.
        time.sleep(0.25 if size() > 1 else 0)
    if dist.is_initialized() and "vllm" not in sys.modules:  # vLLM does it at exit, and only once
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(count: int, ranks_per_share: int = 1) -> range:
    """This rank's part of `count` items. Neighbours stay together, and with them most groups."""
    index, shares = rank() // ranks_per_share, size() // ranks_per_share
    return range(count * index // shares, count * (index + 1) // shares)


def total(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place. With zeros outside each rank's share, that is a gather."""
    if size() > 1:
        dist.all_reduce(tensor)
    return tensor


def gather_tokens(padded: Tensor, is_token: Tensor) -> Tensor:
    """`total` for a padded matrix. Only its tokens travel."""
    if size() > 1:
        padded[is_token] = total(padded[is_token])
    return padded


def gather_lists(items: list[T]) -> list[T]:
    """Every rank's items, in rank order. For small things only."""
    if size() == 1:
        return items
    lists: list[Any] = [None] * size()
    dist.all_gather_object(lists, items)
    return [item for each in lists for item in each]


def on_first_rank(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone. Every rank gets its result, or its complaint."""
    outcome: list[Any] = []
    if rank() == 0:
        try:
            outcome.append(function())
        except ConfigError as error:
            outcome.append(error)
    (result,) = gather_lists(outcome)
    if isinstance(result, ConfigError):
        raise result
    return result


class Mesh:
    """The ranks as a grid with named axes, such as `Mesh(sp=2)` or `Mesh(ep=2, tp=4)`.

    Neighbouring ranks lie along the last axis. The ranks that are left over make up a first axis,
    "dp", along which the data is split. An axis that is not named has size 1.
    """

    def __init__(self, **sizes: int) -> None:
        replicas, spare = divmod(size(), math.prod(sizes.values()))
        if spare:
            raise ConfigError(f"{size()} ranks cannot be laid out as {sizes}.")
        self.sizes = {"dp": replicas} | sizes

    def size(self, axis: str) -> int:
        return self.sizes.get(axis, 1)

    def rank(self, axis: str) -> int:
        return rank() // self._stride(axis) % self.size(axis)

    def group(self, axis: str) -> dist.ProcessGroup:
        """This rank's process group along the axis. All ranks first ask for it at the same time."""
        return _group(self.size(axis), self._stride(axis))

    def on_first_rank(self, axis: str, function: Callable[[], T]) -> T:
        """Call `function` on the first rank of each group. The whole group gets its result."""
        box: list[Any] = [function() if self.rank(axis) == 0 else None]
        if self.size(axis) > 1:
            dist.broadcast_object_list(box, group=self.group(axis), group_src=0)
        return box[0]

    def _stride(self, axis: str) -> int:
        later = itertools.takewhile(lambda name: name != axis, reversed(self.sizes))
        return math.prod(map(self.size, later))


@functools.cache
def _group(members: int, stride: int) -> Any:
    groups = torch.arange(size()).view(-1, members, stride).mT.reshape(-1, members)
    return dist.new_subgroups_by_enumeration(groups.tolist())[0]


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on its parts alone: on no global generator, and not on the rank."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 2


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))
