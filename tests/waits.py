"""Notes, on a CPU, each point at which the host would wait for a GPU.

"cpu:0" stands for the GPU. A tensor is on it if it was made there, sent there, or computed from one
that is. The numbers are real, so a whole update runs as it always does.
"""

import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from picoverl import distributed

GPU = torch.device("cpu", 0)
HOST = torch.device("cpu")
TORCH = str(Path(torch.__file__).parent)
# These operators return a number to the host, or a tensor whose size depends on the numbers.
READS_NUMBERS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _storage(tensor):
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()


def is_on_gpu(value):
    return isinstance(value, Tensor) and hasattr(_storage(value), "is_on_gpu")


def put_on_gpu(tensor):
    _storage(tensor).is_on_gpu = True
    return tensor


class Waits(TorchDispatchMode):
    """`places` has an entry for each wait, which says what waited and where."""

    def __init__(self):
        super().__init__()
        self.places = []
        self.is_paused = False

    def note(self, what):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((TORCH, __file__)):
            frame = frame.f_back
        if not self.is_paused:
            self.places.append(f"{what} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        reads_gpu = any(map(is_on_gpu, tree_leaves((args, kwargs))))
        if reads_gpu and _would_wait(operator, args, kwargs):
            self.note(operator._opname)
        if reads_gpu or kwargs.get("device") == GPU:
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    put_on_gpu(leaf)
        return result

    @contextmanager
    def in_a_kernel(self):
        """Note nothing in the stand-in for a kernel that only a GPU has."""
        with mock.patch.object(self, "is_paused", True):
            yield


def _would_wait(operator, args, kwargs):
    name = operator._opname
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or not is_on_gpu(index) for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "copy_":
        crosses = is_on_gpu(args[0]) != is_on_gpu(args[1]) and args[1].dim() > 0
        return crosses and not any(args[2:]) and not _is_in_fsdp()
    return bool(READS_NUMBERS.intersection(operator.tags))


def _is_in_fsdp():
    """FSDP has the real device, so its own buffers only seem to be on the host."""
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith((TORCH, __file__)):
        if "fsdp" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


@contextmanager
def counting(worker):
    """Treat a worker as being on a GPU, and yield the `Waits`."""
    waits, real_to, real_tolist, real_numpy = Waits(), Tensor.to, Tensor.tolist, Tensor.numpy

    def device_of(tensor):
        is_for_torch = sys._getframe(1).f_code.co_filename.startswith(TORCH)
        return GPU if is_on_gpu(tensor) and not is_for_torch else HOST

    def to(tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and is_on_gpu(args[0]):
            device = GPU
        is_for_torch = sys._getframe(1).f_code.co_filename.startswith(TORCH)
        if device is None or is_for_torch or (device == GPU) == is_on_gpu(tensor):
            return real_to(tensor, dtype or tensor.dtype, copy=copy)
        if not non_blocking:
            waits.note("a blocking copy")
        moved = real_to(tensor, dtype or tensor.dtype, copy=True)
        if device == GPU:
            return put_on_gpu(moved)
        del _storage(moved).is_on_gpu
        return moved

    def from_data(make):
        def made(data, *args, device=None, **kwargs):
            tensor = make(data, *args, **kwargs)
            return tensor if device is None else to(tensor, device)

        return made

    def on_host(read):
        return lambda tensor, **options: read(to(tensor, HOST), **options)

    replacements = [
        (Tensor, "device", property(device_of)),
        (Tensor, "to", to),
        (Tensor, "cpu", lambda tensor: to(tensor, HOST)),
        (Tensor, "tolist", on_host(real_tolist)),
        (Tensor, "numpy", on_host(real_numpy)),
        (Tensor, "new_tensor", lambda like, data: to(torch.tensor(data), like)),
        (torch, "tensor", from_data(torch.tensor)),
        (torch, "as_tensor", from_data(torch.as_tensor)),
        (distributed, "device", lambda: GPU),
        (worker, "device", GPU),
    ]
    for tensor in (*worker.model.parameters(), *worker.model.buffers()):
        put_on_gpu(tensor)
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield stack.enter_context(waits)
