"""Measure the update's GPU memory, without a GPU: `python -m benchmarks.fake_tensors`.

The real actor runs as one rank of a fake process group, on tensors that have sizes and no data: two
full micro-batches, with a plain sum as the loss, and Adam's step. The figure is what CUDA would
call allocated. It leaves out the allocator's gaps, kernels' scratch space, NCCL and CUDA's context.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed._functional_collectives import all_to_all_single
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed import tensor_parallel

import workers
from benchmarks import estimates
from picoverl import distributed
from picoverl.extensions.model_parallel import sharding
from picoverl.forward import attention, fusing, head, kernels, model, recurrent
from picoverl.forward.packing import Pack
from picoverl.metrics import timing
from picoverl.models import offload, optimizer
from picoverl.models.shards import replicas_of
from picoverl.run import memory

LONG = "data.max_response_length=15360 actor.use_kl_loss=false"
FEW = f"{LONG} model.override_config.num_hidden_layers=4"
SHORT_BUDGET = "actor.ppo_max_token_len_per_gpu=8192"
# The model, the ranks, further settings, and whether it must take the unpacked forward pass.
JOBS = (
    ("7B", 8, LONG, False),
    ("7B", 8, f"{LONG} {estimates.OFFLOAD}", False),
    ("30B-A3B", 8, LONG, False),
    ("7B", 8, FEW, True),
    ("Gemma 2 9B", 8, FEW, False),
    ("1.5B", 1, "actor.use_kl_loss=false", False),
    ("30B-A3B", 16, f"{estimates.MIXTURE} actor.use_kl_loss=false", False),
    ("70B", 32, f"{estimates.DENSE} {SHORT_BUDGET} actor.use_kl_loss=false", False),
)


def as_on_a_gpu(stack: ExitStack, is_unpacked: bool) -> None:
    """Take CUDA's branches, and skip what needs real numbers."""
    has_kernel = attention.has_varlen_kernel
    shapes_of = ShardingPropagator._propagate_tensor_meta_non_cached

    def on_a_gpu(q: torch.Tensor, v: torch.Tensor, options: attention.AttentionOptions) -> bool:
        like: Any = SimpleNamespace(is_cuda=True, dtype=q.dtype, shape=q.shape, device=None)
        return has_kernel(like, v, options)

    def on_meta(like: torch.UntypedStorage) -> torch.UntypedStorage:
        return torch.UntypedStorage(like.nbytes(), device="meta")

    def nothing(*_: Any) -> None:
        pass

    def allocate(module: torch.nn.Module, weights: Any, device: torch.device) -> None:
        module.to_empty(device=device)

    def reason_not_to_pack(model: Any) -> str:
        recurrent.adapt(model)
        return "the benchmark asks for it" if is_unpacked else ""

    hooks = ("_pre_fw_hook", "_post_fw_hook", "_pre_bw_hook", "_post_bw_hook")  # totals suffice
    replacements: list[tuple[Any, str, Any]] = [
        (attention, "has_varlen_kernel", on_a_gpu),
        (fusing, "DEFAULT_DEVICES", ("cpu",)),
        (kernels.Kernel, "run_compiled", lambda kernel, *arguments: kernel.function(*arguments)),
        (torch.cuda, "get_device_capability", lambda *_: (9, 0)),
        (model, "_why_not_packable", reason_not_to_pack),
        (memory, "known_reason_not_to_pack", reason_not_to_pack),
        (model, "_has_unknown_head", lambda _: False),
        (model, "_random_weights", lambda _: nullcontext()),
        (distributed, "gather_lists", lambda items: items),
        (DeviceMesh, "__getitem__", unset_fake_temporarily()(DeviceMesh.__getitem__)),
        (DeviceMesh, "_concatenate", unset_fake_temporarily()(DeviceMesh._concatenate)),
        (workers, "fill", allocate),
        (timing, "peak_flops", lambda _: 1.0),
        (optimizer.OptimizerState, "drop_if_blank", nothing),
        (offload, "_host_buffers", lambda storages: list(map(on_meta, storages))),
        (torch.UntypedStorage, "copy_", nothing),
        *((MemTracker, name, nothing) for name in hooks),
        # DTensor works out shapes on whole tensors, which must not count.
        (ShardingPropagator, shapes_of.__name__, unset_fake_temporarily()(shapes_of)),
    ]
    for owner, name, replacement in replacements:
        stack.enter_context(mock.patch.object(owner, name, replacement))
    stack.enter_context(mock.patch.dict(head.CHUNK_LOGITS, cpu=head.CHUNK_LOGITS["cuda"]))


def route_evenly(stack: ExitStack) -> None:
    """Have each rank of expert parallelism get as many tokens as it sends."""

    def evenly(_: Any, tokens: Any, chosen: Any, experts: int, _group: Any, ranks: int) -> Any:
        order, sizes = torch.arange(chosen.numel()), [chosen.numel() // ranks] * ranks
        sent = tokens[order // chosen.shape[1]]
        received = all_to_all_single(sent, sizes, sizes, _group)
        return received, order % experts, order, sizes, sizes

    style = getattr(tensor_parallel, "EpDispatchExpertsParallel", None)
    if style is None:
        raise RuntimeError("The jobs with expert parallelism need transformers 5.19.")
    stack.enter_context(mock.patch.object(style, "_dispatch_tokens", evenly))


def measure(
    size: str, ranks: int, settings: str, is_unpacked: bool, fills: bool = False
) -> tuple[float, float, float]:
    """Return the bytes held, the bytes at the update's peak, and --check's estimate of that peak.

    With `fills`, the update keeps as many activations as it has room for.
    """
    setup = estimates.setup_of(size, ranks, settings)
    cfg = setup.config
    prompt, response = (
        torch.ones(length, dtype=torch.int64)
        for length in (cfg.data.max_prompt_length, cfg.data.max_response_length)
    )
    budget = cfg.actor.ppo_max_token_len_per_gpu or 16384
    count = 1 if is_unpacked else max(1, (budget - len(prompt)) // len(response))
    pack = Pack([prompt] * count, [response] * count, torch.device("cpu"))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    layout = cfg.layout("actor")
    for inner in {1, layout.tensor, layout.expert}:  # meshes need real tensors
        workers.device_mesh(ranks // inner, inner)
    workers.device_mesh(ranks)
    sharding._mesh_of_one_rank()
    with ExitStack() as stack:
        as_on_a_gpu(stack, is_unpacked)
        if layout.expert > 1:
            route_evenly(stack)
        estimate = memory.estimate(setup)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        tracker = stack.enter_context(MemTracker())
        actor = workers.Actor(cfg, setup.policy, steps=1)
        if fills:
            memory.set_activation_budget(setup, actor, None)
        held = tracker.get_tracker_snapshot("current")[torch.device("cpu")]["Total"]
        with actor.offload.on_device():
            for parameter in actor.parameters:
                if replicas_of(parameter) == 1:
                    workers.local_gradient(parameter)
            for is_last in (False, True):  # the second meets what the first has left
                actor.model.set_requires_all_reduce(is_last)
                actor.model(pack, ("log_probs", "entropy"))["log_probs"].sum().backward()
            actor.optimizer.step()
        peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    spare = memory.spare_for_activations(setup, estimate) if fills else 0
    return held, peak, estimate.held + estimate.updating + spare


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the function's result from a fresh process, which sees no GPU."""
    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
    ):
        return fresh.submit(function, *arguments).result()


def main(numbers: list[int], fills: bool) -> None:
    print("| model | GPUs | settings | held | the update's peak | `--check` |\n" + "|---" * 6 + "|")
    for size, ranks, settings, is_unpacked in [JOBS[number] for number in numbers] or JOBS:
        figures = alone(measure, size, ranks, settings, is_unpacked, fills)
        held, peak, estimate = (figure / 1e9 for figure in figures)
        name = f"{size}, unpacked" if is_unpacked else size
        print(
            f"| {name} | {ranks} | {settings} | {held:.1f} GB | "
            f"{peak:.1f} GB | {estimate:.1f} GB ({estimate / peak - 1:+.0%}) |",
            flush=True,
        )


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:] if word != "--spare"], "--spare" in sys.argv)
