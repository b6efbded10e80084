"""Starts and ends the process group, and offers the few collectives that the stages use.

Host tensors, such as the batch, travel over gloo. On GPUs, weights and gradients travel over NCCL.
Every call to the GPU's runtime is in this file, so a port to another accelerator starts here. Only
CUDA is meant to work.
"""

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
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from picoverl import processes, without_expanding
from picoverl.errors import ConfigError, Problems, say_traceback

T = TypeVar("T")
TOKENS_PER_CHUNK = 2**18  # few enough that a chunk's temporaries stay in a core's cache
SECONDS_TO_START = 900  # the longest wait for all ranks to start, whatever the run's time-out is


class OtherRankFailed(Exception):
    """Another rank has failed, and prints the traceback."""


@dataclass
class _State:
    group: dist.ProcessGroup | None = None  # see `using_group`
    is_aborted: bool = False
    timeout: timedelta | None = None  # every group gets this one


_state = _State()


def _define_torchvision_operators() -> None:
    """Let a CUDA build of torchvision be imported beside a CPU build of torch.

    It cannot load its operators there, yet refers to two. transformers imports it if installed.
    """
    if "+cpu" in torch.__version__ and "+cpu" not in importlib.metadata.version("torchvision"):
        signature = "(Tensor a, Tensor b, float c) -> Tensor"
        for name in ("nms", "qnms"):
            if not hasattr(torch.ops.torchvision, name):
                torch.library.define(f"torchvision::{name}", signature)


with suppress(importlib.metadata.PackageNotFoundError):
    _define_torchvision_operators()


# This rank and its device


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def launched() -> tuple[int, int]:
    """Return the machines, and the ranks on each, that torchrun started. Without it, one rank."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return int(os.environ.get("WORLD_SIZE", "1")) // per_node, per_node


def has_gpu() -> bool:
    """Return whether CUDA works. Any other accelerator, such as a Mac's, is left unused."""
    return torch.cuda.is_available()


def gpu_count() -> int:
    """Return the GPUs that the driver reports, which it does even where CUDA does not work."""
    return torch.cuda.device_count()


def device() -> torch.device:
    if has_gpu():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def device_name() -> str:
    return torch.cuda.get_device_name() if has_gpu() else "the CPU"


def compute_capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability(device())


def synchronize() -> None:
    """Wait until the GPU, if there is one, has finished its queued work."""
    if has_gpu():
        torch.accelerator.synchronize()


def empty_cache() -> None:
    """Hand the GPU memory that torch has reserved and does not use back to the driver."""
    if has_gpu():
        torch.accelerator.empty_cache()


@contextmanager
def segments_that_do_not_expand() -> Iterator[None]:
    """Allocate plain GPU memory inside the block, which other processes can map by CUDA IPC."""
    settings = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings(without_expanding(settings))
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def free_gpu_bytes() -> int:
    """Return the memory that this rank can still allocate on its GPU."""
    free, _ = torch.accelerator.get_memory_info()
    return free + torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()


def total_gpu_bytes() -> int:
    """Return the card's size. Unlike `free_gpu_bytes`, this takes no memory for a CUDA context."""
    return int(torch.cuda.get_device_properties(device()).total_memory)


def peak_gpu_bytes() -> int:
    return torch.accelerator.max_memory_allocated()


def device_problems(asked_for: str | None, on_gpu: bool) -> Iterator[str]:
    """Yield a message if the GPU is unusable, or is not what verl's trainer.device asks for."""
    if gpu_count() and not has_gpu():
        yield (
            f"There is a GPU, but torch {torch.__version__} cannot use it. Update the driver, or "
            "install a torch for an older CUDA. To train on the CPU, set CUDA_VISIBLE_DEVICES=''."
        )
    elif asked_for == "cuda" and not on_gpu:
        yield "trainer.device is cuda, but torch finds no GPU. Drop it to train on the CPU."
    elif asked_for == "cpu" and on_gpu:
        yield "trainer.device is cpu, but a GPU is always used. Set CUDA_VISIBLE_DEVICES=''."


def dtype_of(name: str) -> torch.dtype:
    """Return the named type. "auto" is bfloat16 unless the hardware would have to emulate it."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[
            name
        ]
    if has_gpu():
        is_native = compute_capability() >= (8, 0)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def derive_seed(*parts: int | str) -> int:
    """Return a seed that depends on its parts alone, and not on the rank or a global generator."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 2


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


# Sharing work


def share(count: int, ranks_per_share: int = 1) -> range:
    """Return this rank's part of `count` items. It is contiguous, so most groups stay together."""
    index, shares = rank() // ranks_per_share, size() // ranks_per_share
    return range(count * index // shares, count * (index + 1) // shares)


def total(tensor: Tensor) -> Tensor:
    """All-reduce a sum in place. If each rank has zeros outside its share, this is a gather."""
    if size() > 1:
        dist.all_reduce(tensor, group=_state.group)
    return tensor


def any_rank(is_true: bool) -> bool:
    """Return whether this is true on any rank. All ranks must call it together."""
    return bool(total(torch.tensor(int(is_true))))


def row_chunks(padded: Tensor) -> list[slice]:
    """Cut the rows of a [B, T] matrix into chunks, so that work on it needs little memory."""
    rows = max(1, TOKENS_PER_CHUNK // max(1, padded.shape[1]))
    return [slice(start, start + rows) for start in range(0, len(padded), rows)]


def gather_tokens(padded: Tensor, is_token: Tensor) -> Tensor:
    """All-reduce a padded [B, T, ...] tensor in place, without sending its padding."""
    if size() == 1:
        return padded
    for rows in row_chunks(padded):
        flat = padded[rows].view(-1, *padded.shape[2:])
        indices = is_token[rows].flatten().nonzero()[:, 0]
        flat.index_copy_(0, indices, total(flat.index_select(0, indices)))
    return padded


def gather_lists(items: list[T], group: dist.ProcessGroup | None = None) -> list[T]:
    """Return all ranks' items, in rank order. They are pickled, so keep them small."""
    if size() == 1:
        return items
    lists: list[Any] = [None] * size()
    dist.all_gather_object(lists, items, group=group or _state.group)
    return list(itertools.chain.from_iterable(lists))


def on_first_rank(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone. Every rank returns its result, or raises its ConfigError."""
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
    """The ranks as a grid with named axes, such as `Mesh(sp=2)` or `Mesh(sp=2, tp=4)`.

    Neighbouring ranks lie along the last axis. The ranks that are left over make up a first axis,
    "dp", along which the data is split. An axis that is not named has size 1.
    """

    def __init__(self, **sizes: int) -> None:
        replicas, remainder = divmod(size(), math.prod(sizes.values()))
        if remainder:
            raise ConfigError(f"{size()} ranks cannot be laid out as {sizes}.")
        self.sizes = {"dp": replicas} | sizes

    def size(self, axis: str) -> int:
        return self.sizes.get(axis, 1)

    def rank(self, axis: str) -> int:
        return rank() // self._stride(axis) % self.size(axis)

    def group(self, axis: str) -> dist.ProcessGroup:
        """Return this rank's group along the axis. All ranks must make the first call together."""
        return _group(self.size(axis), self._stride(axis))

    def on_first_rank(self, axis: str, function: Callable[[], T]) -> T:
        """Call `function` on the first rank of each group. The whole group gets its result."""
        result: list[Any] = [None]
        if self.rank(axis) == 0:
            result = [function()]
        if self.size(axis) > 1:
            dist.broadcast_object_list(result, group=self.group(axis), group_src=0)
        return result[0]

    def _stride(self, axis: str) -> int:
        """Return the distance between two ranks that are neighbours on this axis."""
        stride = 1
        for name in reversed(self.sizes):
            if name == axis:
                break
            stride *= self.sizes[name]
        return stride


@functools.cache
def _group(members: int, stride: int) -> Any:
    return new_group(members, stride)


def new_group(members: int, stride: int) -> Any:
    """Make groups whose ranks lie `stride` apart, and return this rank's. All ranks must call."""
    groups = torch.arange(size()).view(-1, members, stride).mT.reshape(-1, members)
    local_group, _ = dist.new_subgroups_by_enumeration(groups.tolist(), timeout=_state.timeout)
    return local_group


# Starting


def start(timeout_seconds: int) -> None:
    """Choose this rank's device and join the process group, unless that has been done."""
    if dist.is_initialized():
        return
    nodes, per_node = launched()
    if nodes == 1:
        listen_on_loopback()
    if has_gpu():
        _set_up_gpu(per_node)
    else:
        keep_freed_memory()
        limit_onednn_caches()

    _state.timeout = timedelta(seconds=timeout_seconds)
    if nodes * per_node == 1:
        os.environ.setdefault("RANK", "0")  # vLLM reads these two
        os.environ.setdefault("LOCAL_RANK", "0")
        _join(dist.HashStore(), rank=0, size=1)
        return
    patience = min(timeout_seconds, SECONDS_TO_START)
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
    store = dist.PrefixStore(_name_of_this_attempt(store, rank, size, patience), store)
    store.set_timeout(_state.timeout)
    if nodes > 1:
        _refuse_loopback(store, rank, size)
    _join(store, rank, size)


def listen_on_loopback() -> None:
    """Keep gloo, NCCL and vLLM off the network, unless the user has named an interface for them."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


def _join(store: dist.Store, rank: int, size: int) -> None:
    backend = "cpu:gloo,cuda:nccl" if has_gpu() else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=_state.timeout
    )


def _set_up_gpu(per_node: int) -> None:
    if per_node > gpu_count():
        raise ConfigError(
            f"torchrun started {per_node} ranks on {gpu_count()} GPUs. Lower --nproc_per_node."
        )
    torch.accelerator.set_device_index(device())
    # torchrun's default of one thread is too few for an optimizer that runs on the host.
    if per_node > 1 and torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // per_node))


def keep_freed_memory() -> None:
    """Make malloc keep freed memory for reuse, as CUDA's caching allocator does.

    glibc would hand each tensor back to the system, and fault its pages in again the next time.
    On a Xeon that costs a seventh of a step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the options' numbers in malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # larger blocks would fragment the heap
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def limit_onednn_caches() -> None:
    """Make oneDNN and torch keep the kernels of 32 shapes, which is enough for a pass.

    They would keep 1,024. The small blocks of each land among freed tensors, whose space malloc
    then cannot reuse, so the heap would grow by gigabytes as the batches' shapes change.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def _name_of_this_attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """Agree on a new prefix for the store's keys.

    torchrun's store outlives a restart, with the addresses of the dead ranks still in it. Its count
    of restarts differs between machines, so the ranks ask rank 0 for a name.
    """
    if rank > 0:
        question = store.add("questions", 1)
        name = store.get(f"answer {question}").decode()
        store.add(f"present {name}", 1)
        return name
    name = f"attempt {store.add('attempts', 1)}"
    answered = 0
    deadline = time.monotonic() + patience
    while store.add(f"present {name}", 0) < size - 1:  # adding 0 reads a counter
        if answered < store.add("questions", 0):
            answered += 1
            store.set(f"answer {answered}", name)
        elif time.monotonic() > deadline:
            raise TimeoutError("Not every rank has started. See the other machines' logs.")
        else:
            time.sleep(0.01)
    return name


def _refuse_loopback(store: dist.Store, rank: int, size: int) -> None:
    """Raise on all ranks if gloo would listen where the other machines cannot reach it."""
    # By default it listens at the address of the host's name, or on loopback if there is none.
    name, address = socket.gethostname(), "127.0.0.1"
    with suppress(OSError):
        address = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
    is_loopback = address.startswith("127.") or address == "::1"
    is_unreachable = is_loopback and "GLOO_SOCKET_IFNAME" not in os.environ
    store.set(f"host {rank}", f"{is_unreachable} {name}")

    hosts, unreachable = set(), set()
    for peer in range(size):
        flag, _, host = store.get(f"host {peer}").decode().partition(" ")
        hosts.add(host)
        if flag == "True":
            unreachable.add(host)
    if unreachable and len(hosts) > 1:
        raise ConfigError(
            f"The name of {', '.join(sorted(unreachable))} leads to loopback there, where no other "
            "machine can reach it. Set GLOO_SOCKET_IFNAME to the network interface between the "
            "machines."
        )


def collect_problems(timeout_seconds: int, prepare: Callable[[], T]) -> T:
    """Return `prepare()`. If it raises a ConfigError on any machine, raise that on all of them."""
    nodes, _ = launched()
    if nodes == 1:
        return prepare()
    start(max(1, timeout_seconds))
    local = Problems()
    with local.collect():
        result = prepare()
    found = gather_lists([(problem, socket.gethostname()) for problem in local.found])

    ranks_with = Counter(problem for problem, _ in found)
    problems = Problems()
    for problem, host in found:
        if ranks_with[problem] == size():
            problems.add(problem)
        else:
            problems.add(f"On {host}: {problem}")
    problems.raise_if_any()
    return result


# Groups for ranks that only generate


def restart_with(store: dist.Store, rank: int, size: int) -> None:
    """Leave the process group, and form a new one of the ranks that pass this store."""
    total(torch.zeros(1))  # a barrier
    dist.destroy_process_group()
    _group.cache_clear()
    _join(store, rank, size)


def standalone_group(store: dist.Store, rank: int, size: int, device_type: str) -> Any:
    """Return a group of the ranks that pass this store, which may be in different worlds."""
    assert _state.timeout
    if device_type == "cpu":
        return dist.ProcessGroupGloo(store, rank, size, _state.timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _state.timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


# Failing and ending


def new_host_group() -> dist.ProcessGroup:
    """Return a new group of all ranks, for host tensors. All ranks must call this together."""
    group = dist.new_group(backend="gloo", timeout=_state.timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


@contextmanager
def using_group(group: dist.ProcessGroup) -> Iterator[None]:
    """Make this module's collectives use another group of all ranks, as they must after `abort`."""
    _state.group = group
    try:
        yield
    finally:
        _state.group = None


def current_group() -> dist.ProcessGroup | None:
    return _state.group


def abort(spared: Collection[dist.ProcessGroup]) -> None:
    """Break all of this rank's groups but those `spared`. A thread that waits in one raises."""
    _state.is_aborted = True
    for group in list(dist.distributed_c10d._world.pg_map):
        if group in spared or group.size() == 1:
            continue
        for device_type in group._device_types:
            backend: Any = group._get_backend(device_type)
            if backend.name() != "gloo":
                backend.abort()
                continue
            # gloo has no abort, but it closes a group's connections after a time-out.
            unused_tag = 2**20
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    backend.recv([torch.zeros(1)], peer, unused_tag).wait(timedelta(milliseconds=1))


def is_aborted() -> bool:
    return _state.is_aborted


@contextmanager
def exiting_together() -> Iterator[None]:
    """Wrap a whole program, so that the ranks exit together and one rank's crash ends them all."""
    processes.end_descendants_at_exit()
    try:
        yield
    except OtherRankFailed:
        time.sleep(10)  # torchrun ends all ranks when one exits, so let the failed one print first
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
        total(torch.zeros(1))  # a barrier
    finally:
        # gloo's threads need the GIL to free a finished collective's tensors. One that asks for it
        # while Python is shutting down aborts the process, and they cannot be joined.
        if size() > 1:
            time.sleep(0.25)
    if dist.is_initialized() and "vllm" not in sys.modules:  # vLLM destroys it at exit, just once
        dist.destroy_process_group()


def exit_immediately(status: int) -> None:
    """Exit without closing the process groups, which would wait for the other ranks."""
    processes.end_descendants()
    os._exit(status)
