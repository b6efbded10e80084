"""The host buffers that offloaded tensors wait in."""

import gc
import math
from unittest import mock

import harness
import pytest
import torch

import workers
from picoverl.models import offload
from picoverl.models.shards import local


def shard_sizes(layers, width, kv_width, mlp_width, ranks):
    """Return the bytes of one rank's float32 shard of each tensor of a Qwen2.5 model."""
    block = [width * width, width * kv_width] * 2 + [width * mlp_width] * 3
    block += [width] * 3 + [kv_width] * 2
    return [4 * count // ranks for count in [152064 * width] * 2 + [width] + block * layers]


def slabs_for(sizes):
    """Return the arguments of each allocation, if tensors of these sizes were on a GPU."""
    on_gpu = [mock.Mock(device=torch.device("cuda"), nbytes=lambda n=n: n) for n in sizes]
    asked = []

    def allocate(size, dtype, pin_memory):
        asked.append((size, pin_memory))
        return Slab(0, size)

    with mock.patch.object(torch, "empty", allocate):
        offload._host_buffers(on_gpu)
    return asked


class Slab:
    """Stands for a range of bytes, without the memory."""

    def __init__(self, start, end):
        self.start, self.end = start, end

    def __len__(self):
        return self.end - self.start

    def __getitem__(self, part):
        return Slab(self.start + part.start, self.end)

    def storage_offset(self):
        return self.start

    def untyped_storage(self):
        return self


@pytest.mark.parametrize(
    "shape", [(28, 3584, 512, 18944, 8), (64, 5120, 1024, 27648, 32), (28, 3584, 512, 18944, 1)]
)
def test_adams_moments_pin_little_more_than_they_use(shape):
    sizes = shard_sizes(*shape) * 2
    asked = slabs_for(sizes)
    assert all(is_pinned for _, is_pinned in asked)
    pinned = sum(2 ** math.ceil(math.log2(size)) for size, _ in asked)  # as torch rounds them
    assert sum(sizes) <= pinned < 1.03 * sum(sizes)


def test_buffers_of_any_size_keep_their_own_values():
    tensors = [torch.randn(count) for count in (0, 1, 15, 16, 17, 1000, 1000, 4096)]
    tensors.append(torch.randn(7).bfloat16())
    expected = [tensor.clone() for tensor in tensors]
    moved = offload.Offload(tensors)
    gc.collect()  # only the buffers refer to their slabs
    for _ in range(2):
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
        assert all(map(torch.equal, map(moved.view, tensors), expected))
        with moved.on_device():
            assert all(map(torch.equal, tensors, expected))


def test_adams_state_is_offloaded_during_the_passes_and_reuses_its_buffers(toy, monkeypatch):
    bytes_on_device, run = [], workers.Worker.run

    def noting(self, *arguments, **options):
        moments = [local(state["exp_avg"]) for state in self.optimizer.state.values()]
        bytes_on_device.append(sum(moment.untyped_storage().nbytes() for moment in moments))
        return run(self, *arguments, **options)

    changes = "actor.ppo_mini_batch_size=2"
    usual = toy.train(changes)
    monkeypatch.setattr(workers.Worker, "run", noting)
    with mock.patch.object(offload, "_host_buffers", wraps=offload._host_buffers) as allocate:
        offloaded = toy.train(changes, "actor.fsdp_config.optimizer_offload=true")
    assert set(bytes_on_device) == {0}
    assert sum(bool(call.args[0]) for call in allocate.call_args_list) == 1
    harness.assert_same_tensors(offloaded.state(), usual.state())
