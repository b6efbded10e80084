"""--check counts the host memory that offloading takes."""

import math
from dataclasses import replace

import pytest
import tiny

from picoverl.run import memory

FSDP = "actor.fsdp_config"


def estimate(toy, changes):
    return memory.estimate(replace(toy.prepare(changes), on_gpu=True, ranks=2))


def test_each_kind_of_offloading_is_counted(toy):
    shards = [parameter.numel() // 2 for parameter in tiny.model().parameters()]
    rounded = sum(2 ** math.ceil(math.log2(shard)) for shard in shards)
    for changes, numbers in {
        "": 0,
        f"{FSDP}.optimizer_offload=true": 2 * sum(shards),
        f"{FSDP}.param_offload=true": sum(shards),
        f"{FSDP}.offload_policy=true": 2 * rounded + 2 * sum(shards),
    }.items():
        need = estimate(toy, f"{changes} model.dtype=float32")
        assert need.offloaded == pytest.approx(4 * numbers)
        assert ("Offloading takes" in str(need)) == bool(numbers)
    assert estimate(toy, "model.enable_activation_offload=true").offloaded > 0
    reference = "actor.use_kl_loss=true ref.fsdp_config.offload_policy=true"
    assert estimate(toy, reference).offloaded == pytest.approx(4 * rounded)
