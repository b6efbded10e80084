"""Count an H100's time for one micro-batch, without a GPU: `python -m benchmarks.counted_time`.

The real actor runs forward and backward on fake tensors, as one rank. Each operator costs the
larger of its arithmetic at the matrix rate and its reads and writes at the memory's rate. A fused
kernel costs the bytes that Inductor reports for it, when it is compiled here for the real sizes.
Collectives, the optimizer and the launches' overhead are left out, so this is no measurement.

Arguments choose models, and may add settings. With `--profile` it lists picoverl's dearest
operators, in place of the table. A row takes a few minutes.
"""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._inductor import metrics
from torch._inductor.async_compile import AsyncCompile
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import workers
from benchmarks import estimates
from benchmarks.fake_tensors import alone, as_on_a_gpu
from picoverl.errors import exit_on_config_error
from picoverl.forward import kernels
from picoverl.forward.packing import Pack
from picoverl.run import memory

# An H100's rates for a second: bfloat16 products, flash attention, and memory.
PRODUCT_FLOPS, ATTENTION_FLOPS, MEMORY_BYTES = 700e12, 330e12, 2.7e12
RANKS = {"0.5B": 1, "1.5B": 1, "7B": 8, "30B-A3B": 8, "Qwen3.5-2B": 1}
TOKENS = 16384  # the default budget on a GPU
TINY_LENGTHS = "data.max_prompt_length=20 data.max_response_length=30"
TINY_LENGTHS += " actor.ppo_max_token_len_per_gpu=110"
OUTPUTS = ("log_probs", "entropy")

# Parts of operators' names: those that move no data on the device, those that touch only some of
# their first argument, and those that only write.
FREE = (
    "empty",
    "detach",
    "wait_tensor",
    "c10d",
    "prim.",
    "_unsafe_view",
    "split",
    "unbind",
    "profiler",
)
SPARSE = ("gather.", "scatter_add_", "index_select", "embedding.")
FILLS = ("zeros_like", "fill_", "zero_")
PRODUCTS = ("mm", "addmm", "bmm", "_grouped_mm")


@dataclass
class Count:
    """Seconds by kind of work and by operator, and the number of launches."""

    by_kind: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    by_operator: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    launches: int = 0

    @property
    def milliseconds(self) -> float:
        return 1e3 * sum(self.by_kind.values())

    def add(self, kind: str, operator: str, seconds: float, launches: int = 1) -> None:
        self.by_kind[kind] += seconds
        self.by_operator[operator] += seconds
        self.launches += launches

    def profile(self) -> str:
        rows = [*Counter(self.by_kind).most_common(), *Counter(self.by_operator).most_common(14)]
        return "\n".join(f"  {seconds * 1e3:10.4g} ms {name}" for name, seconds in rows)


class Roofline(TorchDispatchMode):
    """Adds each operator to a `Count`. Attention has `pairs` of a query and a key for each head."""

    def __init__(self, pairs: float) -> None:
        super().__init__()
        self.pairs = pairs
        self.count = Count()
        self.is_paused = False
        self.reports: dict[str, tuple[int, int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = str(func)
        is_free = any(part in name for part in FREE) and "_copy." not in name
        if self.is_paused or getattr(func, "is_view", False) or is_free:
            return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if any(part in name for part in SPARSE):
            tensors = tensors[1:] * 2
        if any(part in name for part in FILLS):
            tensors = tensors[-1:]
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

        if name.split(".")[1] in PRODUCTS:
            left, right = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() > 1][-2:]
            flops = 2 * left.numel() * right.shape[-1]
            self.count.add("products", name, max(moved / MEMORY_BYTES, flops / PRODUCT_FLOPS))
        elif "varlen" in name or "flash_attention" in name:
            is_backward = "backward" in name
            q = args[1] if is_backward else args[0]  # its second axis is the heads'
            flops = 4 * self.pairs * q.shape[1] * q.shape[-1] * (2.5 if is_backward else 1)
            self.count.add("attention", name, flops / ATTENTION_FLOPS)
        else:
            self.count.add("the rest", name, moved / MEMORY_BYTES)
        return result

    def run_fused(self, kernel: kernels.Kernel, *arguments: Any) -> Any:
        """Count a fused call by the compiler's report. The eager function gives the shapes."""
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        key = f"{kernel.name} {kernel.function.__name__} {layouts}"
        if key not in self.reports:
            self.reports[key] = compilers_report(kernel.function, arguments)
        moved, launches = self.reports[key]
        self.count.add("the rest", f"fused: {kernel.name}", moved / MEMORY_BYTES, launches)
        self.is_paused = True
        result = kernel.function(*arguments)
        self.is_paused = False
        return result


class Compiled(BaseException):
    """Ends a call once its graph is compiled, since running it would take long and tell nothing."""


def compilers_report(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[int, int]:
    """Return the bytes that Inductor's kernels for this call read and write, and their number."""

    def unfilled(fake: Tensor) -> Tensor:
        return kernels.as_input(torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype))

    def stop(*_: Any) -> None:
        raise Compiled

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., None]:
        torch._dynamo.lookup_backend("inductor")(graph, inputs)
        return stop

    torch.compiler.reset()  # the report is for the sizes that a graph was first compiled for
    metrics.reset()
    with _disable_current_modes(), _reporting(), suppress(Compiled):
        compiled = torch.compile(kernels.call, backend=backend, dynamic=True, fullgraph=True)
        compiled(function, *tree_map_only(Tensor, unfilled, arguments))
    assert metrics.num_bytes_accessed, "the compiler has made no report"
    return metrics.num_bytes_accessed, metrics.generated_kernel_count


@contextmanager
def _reporting() -> Iterator[None]:
    """Have Inductor count, which it does only with its log on, and not for a cached graph."""
    torch._logging.set_logs(inductor_metrics=True)
    with (
        mock.patch.object(logging.Logger, "handle"),
        mock.patch.object(AsyncCompile, "cpp_pybinding"),  # nothing will run, so nothing is built
        torch._dynamo.config.patch(kernels.COMPILER_SETTINGS),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


# The two updates


def full_micro_batch(config: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return as many samples of one prompt as fit, with prompt and responses of full length."""
    prompt, response = config.data.max_prompt_length, config.data.max_response_length
    count = max(1, ((config.actor.ppo_max_token_len_per_gpu or TOKENS) - prompt) // response)
    ids = torch.randint(100, (prompt + count * response,))
    return [ids[:prompt]] * count, list(ids[prompt:].split(response))


def ready_actor(setup: Any) -> workers.Actor:
    """Return the actor as an update finds it."""
    actor = workers.Actor(setup.config, setup.policy, steps=1)
    memory.set_activation_budget(setup, actor, None)
    for parameter in actor.parameters:
        workers.local_gradient(parameter)
    return actor


class PlainPolicy(nn.Module):
    """A transformers model with SDPA, on a batch of whole samples. It recomputes nothing."""

    def __init__(self, setup: Any) -> None:
        super().__init__()
        self.model = setup.policy.empty_policy()
        self.model.set_attn_implementation("sdpa")
        config = replace(setup.config, model=replace(setup.config.model, fuse=False))
        workers.shard(self, iter(()), config, config.actor.fsdp_config)
        for parameter in self.parameters():
            workers.local_gradient(parameter)

    def forward(self, prompts: Tensor, responses: Tensor) -> dict[str, Tensor]:
        ids = torch.cat([prompts, responses[:, :-1]], 1)
        # On real tensors transformers would see that it needs no mask.
        with mock.patch(f"{type(self.model).__module__}.create_causal_mask", return_value=None):
            output = self.model(ids, use_cache=False, logits_to_keep=responses.shape[1])
        log_probs = output.logits.log_softmax(-1, dtype=torch.float32)
        with torch.no_grad():
            entropy = -(log_probs.exp() * log_probs).sum(-1)
        return {"log_probs": log_probs.gather(-1, responses[..., None]), "entropy": entropy}


def setup_of(size: str, settings: str = "") -> Any:
    if size == "tiny":
        settings = f"{TINY_LENGTHS} {settings}"
    return estimates.setup_of(size, RANKS.get(size, 1), f"actor.use_kl_loss=false {settings}")


def count(size: str, settings: str = "", is_plain: bool = False) -> Count:
    """Count one micro-batch of picoverl's update, or of the plain one. It takes a fresh process."""
    setup = setup_of(size, settings)
    ranks = setup.ranks
    prompts, responses = full_micro_batch(setup.config)
    pack = Pack(prompts, responses, torch.device("cpu"))
    stacked = torch.stack(prompts), torch.stack(responses)
    prompt, response, samples = len(prompts[0]), len(responses[0]), len(responses)
    pairs = samples * (prompt * response + response**2 / 2)
    pairs += (samples if is_plain else 1) * prompt**2 / 2
    roofline = Roofline(pairs)

    def run_fused(kernel: kernels.Kernel, *arguments: Any) -> Any:
        return roofline.run_fused(kernel, *arguments)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    workers.device_mesh(ranks)  # a mesh needs real tensors
    with ExitStack() as stack:
        as_on_a_gpu(stack, is_unpacked=False)
        stack.enter_context(mock.patch.object(kernels.Kernel, "run_compiled", run_fused))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model = PlainPolicy(setup) if is_plain else ready_actor(setup).model
        with roofline:
            outputs = model(*stacked) if is_plain else model(pack, OUTPUTS)
            outputs["log_probs"].sum().backward()
    assert not kernels.given_up
    return roofline.count


def main(words: list[str]) -> None:
    settings = " ".join(word for word in words if "=" in word)
    sizes = [word for word in words if "=" not in word and word != "--profile"]
    if not set(sizes) <= estimates.SHAPES.keys():
        sys.exit(f"The models are {', '.join(estimates.SHAPES)}.\n\n{__doc__}")
    if "--profile" in words:
        for size in sizes or RANKS:
            ours = alone(count, size, settings)
            print(f"counted micro-batch of {size}: {ours.milliseconds:.4g} ms\n{ours.profile()}")
        return

    columns = "model | GPUs | plain transformers | unfused | picoverl | of it, the rest | launches"
    print(f"| {columns} |\n" + "|---" * 7 + "|")
    for size in sizes or RANKS:
        plain = alone(count, size, settings, True)
        unfused = alone(count, size, f"{settings} model.fuse=false")
        ours = alone(count, size, settings)
        times = " | ".join(f"{side.milliseconds:,.0f} ms" for side in (plain, unfused, ours))
        rest = 1e3 * ours.by_kind["the rest"] / ours.milliseconds
        cells = f"{size} | {RANKS.get(size, 1)} | {times} | {rest:.0%} | {ours.launches:,}"
        print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    with exit_on_config_error():
        main(sys.argv[1:])
