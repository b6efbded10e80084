"""The process group, and the few ways in which ranks share work."""

import ctypes
import functools
import hashlib
import importlib.metadata
import itertools
import math
import os
import platform
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from picoverl import processes
from picoverl.errors import ConfigError, Problems, say_traceback

T = TypeVar("T")
TOKENS_PER_CHUNK = 2**18  # of a large batch; their temporaries stay in a core's cache
SECONDS_TO_START = 900  # for all ranks, however long their collectives may wait later


class OtherRankFailed(Exception):
    """That rank has the traceback."""


@dataclass
class _State:
    group: dist.ProcessGroup | None = None  # see `using_group`
    is_aborted: bool = False
    timeout: timedelta | None = None  # of every group


_state = _State()

# A torchvision for CUDA cannot load its operators beside a torch for the CPU, yet its import names
# two. transformers imports it wherever it is installed.
with suppress(importlib.metadata.PackageNotFoundError):
    if "+cpu" in torch.__version__ and "+cpu" not in importlib.metadata.version("torchvision"):
        for _name in (each for each in ("nms", "qnms") if not hasattr(torch.ops.torchvision, each)):
            torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")


def launched() -> tuple[int, int]:
    """The machines, and the ranks on each, that torchrun started. Plain python is one rank."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return int(os.environ.get("WORLD_SIZE", "1")) // per_node, per_node


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def device_problems(asked_for: str | None, on_gpu: bool) -> Iterator[str]:
    """`asked_for` is verl's trainer.device."""
    # The count comes from the driver's management library, which works where CUDA does not.
    if torch.cuda.device_count() and not torch.cuda.is_available():
        yield (
            f"There is a GPU, but torch {torch.__version__} cannot use it. Update the driver, or "
            "install a torch for an older CUDA. To train on the CPU, set CUDA_VISIBLE_DEVICES=''."
        )
    elif asked_for == "cuda" and not on_gpu:
        yield "trainer.device is cuda, but torch finds no GPU. Drop it to train on the CPU."
    elif asked_for == "cpu" and on_gpu:
        yield "trainer.device is cpu, but a GPU is always used. Set CUDA_VISIBLE_DEVICES=''."


def dtype_of(name: str) -> torch.dtype:
    """`auto` asks the hardware, since emulated bfloat16 is several times slower than float32."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if torch.cuda.is_available():
        is_native = torch.cuda.get_device_capability(device())[0] >= 8
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def keep_freed_memory() -> None:
    """For the host, what CUDA's caching allocator does. On a Xeon it saves a seventh of a step.

    glibc would hand each tensor back to the system, and fault its pages in again the next time.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # larger ones would fragment the heap
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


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
        if per_node > 1 and torch.get_num_threads() == 1:  # torchrun's default, too few for Adam
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // per_node))
    else:
        keep_freed_memory()
    timeout = _state.timeout = timedelta(seconds=timeout_seconds)
    if nodes * per_node > 1:
        patience = min(timeout_seconds, SECONDS_TO_START)
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
        store = dist.PrefixStore(_name_of_this_attempt(store, rank, size, patience), store)
        store.set_timeout(timeout)
        if nodes > 1:
            _refuse_loopback(store, rank, size)
    else:
        store, rank, size = dist.HashStore(), 0, 1
        os.environ.setdefault("RANK", "0")  # vLLM reads these two
        os.environ.setdefault("LOCAL_RANK", "0")
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def restart_with(store: dist.Store, rank: int, size: int) -> None:
    """From here on, the world is only those ranks that come with this store."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    total(torch.zeros(1))
    dist.destroy_process_group()
    _group.cache_clear()
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=_state.timeout
    )


def standalone_group(store: dist.Store, rank: int, size: int, device_type: str) -> Any:
    """Of the ranks that come with this store, whatever their worlds are."""
    assert _state.timeout
    if device_type == "cpu":
        return dist.ProcessGroupGloo(store, rank, size, _state.timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _state.timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _refuse_loopback(store: dist.Store, rank: int, size: int) -> None:
    """Unless told otherwise, gloo listens at the address of the host's name."""
    name, address = socket.gethostname(), "127.0.0.1"  # which it also takes if there is none
    with suppress(OSError):
        address = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0]  # type: ignore[assignment]
    is_loopback = address.startswith("127.") or address == "::1"
    is_astray = is_loopback and "GLOO_SOCKET_IFNAME" not in os.environ
    store.set(f"host {rank}", f"{int(is_astray)}{name}")
    hosts = {store.get(f"host {each}").decode() for each in range(size)}
    astray = sorted(host[1:] for host in hosts if host[0] == "1")
    if astray and len({host[1:] for host in hosts}) > 1:
        raise ConfigError(
            f"The name of {', '.join(astray)} leads to loopback there, where no other machine can "
            "reach it. Set GLOO_SOCKET_IFNAME to the network interface between the machines."
        )


def collect_problems(timeout_seconds: int, prepare: Callable[[], T]) -> T:
    """`prepare`'s result. Several machines meet first, so that each hears of any one's problem."""
    if launched()[0] == 1:
        return prepare()
    start(max(1, timeout_seconds))
    own, host = Problems(), socket.gethostname()
    with own.collect():
        result = prepare()
    found, everyone = gather_lists([(problem, host) for problem in own.found]), Problems()
    for problem, host in found:
        is_everywhere = sum(each == problem for each, _ in found) == size()
        everyone.add(problem if is_everywhere else f"On {host}: {problem}")
    everyone.raise_if_any()
    return result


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
            raise TimeoutError("Not every rank has started. See the other machines' logs.")
        else:
            time.sleep(0.01)
    return name


@contextmanager
def exiting_together() -> Iterator[None]:
    """Around a whole program: the ranks leave together, or else one's crash ends them all."""
    processes.end_descendants_at_exit()
    try:
        yield
    except OtherRankFailed:
        time.sleep(10)  # torchrun ends all ranks when one exits, and that one has yet to speak
        exit_immediately(1)
    except SystemExit as error:
        if is_aborted() or (error.code == 2 and size() > 1):  # the others may be in a collective
            exit_immediately(error.code if isinstance(error.code, int) else 1)
        raise
    except Exception as error:
        say_traceback(error)
        if size() > 1:
            exit_immediately(1)
        raise SystemExit(1) from None
    else:
        total(torch.zeros(1))
    finally:
        # gloo's threads need the GIL to let go of a finished collective's tensors. One that asks
        # for it while Python is shutting down aborts the process, and they cannot be joined.
        time.sleep(0.25 if size() > 1 else 0)
    if dist.is_initialized() and "vllm" not in sys.modules:  # vLLM does it at exit, and only once
        dist.destroy_process_group()


def exit_immediately(status: int) -> None:
    """An orderly exit would close the process groups, and so wait for the other ranks."""
    processes.end_descendants()
    os._exit(status)


def new_host_group() -> dist.ProcessGroup:
    """One more group of all ranks, for host tensors. All ranks ask for it at the same time."""
    group = dist.new_group(backend="gloo", timeout=_state.timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


def abort(spared: Collection[dist.ProcessGroup]) -> None:
    """Break off this rank's collectives for good, so that a thread that waits in one raises."""
    _state.is_aborted = True
    for group in list(dist.distributed_c10d._world.pg_map):
        if group in spared or group.size() == 1:
            continue
        for kind in group._device_types:
            backend: Any = group._get_backend(kind)
            if backend.name() != "gloo":
                backend.abort()
                continue
            # gloo has no abort, but it closes a group's connections after a time-out.
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    backend.recv([torch.zeros(1)], peer, 2**20).wait(timedelta(milliseconds=1))


def current_group() -> dist.ProcessGroup | None:
    return _state.group


def is_aborted() -> bool:
    return _state.is_aborted


@contextmanager
def using_group(group: dist.ProcessGroup) -> Iterator[None]:
    """Inside it, this module's collectives use another group of all ranks."""
    _state.group = group
    try:
        yield
    finally:
        _state.group = None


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
        dist.all_reduce(tensor, group=_state.group)
    return tensor


def row_chunks(padded: Tensor) -> list[slice]:
    """Cuts for work on a [B, T] matrix whose temporaries would be larger than it is."""
    size = max(1, TOKENS_PER_CHUNK // max(1, padded.shape[1]))
    return [slice(start, start + size) for start in range(0, len(padded), size)]


def gather_tokens(padded: Tensor, is_token: Tensor) -> Tensor:
    """`total` for a padded matrix. Only its tokens travel."""
    for rows in row_chunks(padded) if size() > 1 else ():
        some = padded[rows].view(-1, *padded.shape[2:])
        places = is_token[rows].flatten().nonzero()[:, 0]
        some.index_copy_(0, places, total(some.index_select(0, places)))
    return padded


def gather_lists(items: list[T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's items, in rank order. For small things only."""
    if size() == 1:
        return items
    lists: list[Any] = [None] * size()
    dist.all_gather_object(lists, items, group=group or _state.group)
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
    return new_group(members, stride)


def new_group(members: int, stride: int) -> Any:
    """This rank's, among groups whose ranks lie `stride` apart. All ranks ask at the same time."""
    groups = torch.arange(size()).view(-1, members, stride).mT.reshape(-1, members)
    return dist.new_subgroups_by_enumeration(groups.tolist(), timeout=_state.timeout)[0]


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on its parts alone: on no global generator, and not on the rank."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 2


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))
