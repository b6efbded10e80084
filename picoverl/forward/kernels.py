"""Turns a small function of tensors into fused kernels by torch.compile, without trusting them.

Each compiled graph is compared with the eager function on the first real arguments that it gets,
which is in the run's first micro-batch. If it differs or fails, the eager function takes over.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from picoverl import distributed, interrupt
from picoverl.errors import first_line, say

# How far a row of an output may be from the eager one. Eager code rounds after every operator.
TOLERANCE = {torch.bfloat16: 0.06, torch.float16: 0.01}
FULL_PRECISION_TOLERANCE = 1e-3

COMPILER_SETTINGS = {
    "recompile_limit": 256,  # every kernel is a variant of one function, `call`
    "specialize_float": True,  # an epsilon or a temperature is a constant
    "disable": False,  # vLLM on a CPU turns compilation off, for its own functions
}

given_up: dict[str, str] = {}  # the kernels that run eagerly from now on, with the reasons
graphs_run: list[object] = []  # holds the compiled graph that the current call has run


class Kernel:
    """A function that changes none of its arguments. No gradient flows through it."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function
        self.trusted_graphs: set[tuple[object, ...]] = set()

    @torch.no_grad()
    def __call__(self, *arguments: Any) -> Any:
        arguments = tree_map_only(Tensor, as_input, arguments)
        is_empty = any(tensor.numel() == 0 for tensor in _tensors_in(arguments))
        if not is_empty and self.name not in given_up and not interrupt.is_pending():
            try:
                return self.run_compiled(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler may raise anything
                if not interrupt.is_pending():  # Ctrl-C ends the compiler's process too
                    self.give_up(first_line(getattr(error, "inner_exception", error)))
        return self.function(*arguments)

    def give_up(self, reason: str) -> None:
        given_up[self.name] = reason
        say(f"note: rank {distributed.rank()} runs {self.name} unfused, which is slower: {reason}")

    def run_compiled(self, *arguments: Any) -> Any:
        """Run the compiled function. Raise if it differs from the eager one on its first use."""
        graphs_run.clear()
        # Under a dispatch mode, such as selective recomputation's, torch would not compile.
        with _disable_current_modes(), torch._dynamo.config.patch(COMPILER_SETTINGS):
            result = _compiled_call()(self.function, *arguments)
        graphs = tuple(graphs_run)
        if not graphs:
            raise RuntimeError("torch.compile is turned off")
        if graphs in self.trusted_graphs:
            return result
        expected = self.function(*arguments)
        if _is_telling(expected):
            _require_close(result, expected)
            self.trusted_graphs.add(graphs)
            return result
        return expected


def as_input(tensor: Tensor) -> Tensor:
    """Detach a tensor, and have the compiler treat its width as a constant.

    A GPU kernel loads 16 bytes at once only if it knows that the width allows that. Every other
    size stays variable, and so does the last one of a tensor of indices, which may count tokens.
    """
    tensor = tensor.detach()
    if tensor.dim() > 1 and tensor.is_floating_point() and tensor.shape[-1] % 8 == 0:
        torch._dynamo.mark_static(tensor, tensor.dim() - 1)
    return tensor


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    """Return `call`, compiled so that one graph serves all lengths."""
    return torch.compile(call, backend=_inductor_that_tells, dynamic=True, fullgraph=True)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def _inductor_that_tells(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile as torch does by default, and have the result note each time that it runs."""
    compiled = _inductor(graph, inputs)

    def run(*arguments: Any) -> Any:
        graphs_run.append(compiled)
        return compiled(*arguments)

    return run


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _is_telling(expected: Any) -> bool:
    """Return false for all zeros and for an overflow, with which a wrong kernel could agree."""
    total = sum(float(_row_norms(tensor).sum()) for tensor in _tensors_in(expected))
    return 0 < total < math.inf


def _row_norms(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32)


def _require_close(result: Any, expected: Any) -> None:
    """Compare row by row, so that neither a few wrong rows nor a few huge ones hide a fault."""
    for fused, eager in zip(_tensors_in(result), _tensors_in(expected), strict=True):
        if (fused.shape, fused.dtype) != (eager.shape, eager.dtype):
            raise RuntimeError("the fused result has another shape or type than the eager one")
        errors = _row_norms(fused - eager)
        sizes = _row_norms(eager)
        smallest = torch.finfo(eager.dtype).smallest_normal  # below it, digits are lost
        error = float((errors / (sizes + sizes.mean() + smallest)).max())
        if not error <= TOLERANCE.get(eager.dtype, FULL_PRECISION_TOLERANCE):  # NaN fails too
            raise RuntimeError(f"the fused result is {error:.1e} off the eager one")


class Fused:
    """Gives a function a kernel for its result and one for its gradients.

    It saves only the arguments, and the second kernel recomputes what it needs. So what a block
    saves is the same if a kernel is given up between its forward pass and its recomputation.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.function = function
        self.forward = Kernel(name, _with_keywords)
        self.backward = Kernel(name, _gradients)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # model.compile fuses a whole block. The backward pass would not repeat an autocast.
        if torch.compiler.is_compiling() or torch.is_autocast_enabled(distributed.device().type):
            return self.function(*args, **kwargs)
        return _FusedFunction.apply(self, tuple(kwargs), *args, *kwargs.values())


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fused: Fused, keywords: tuple[str, ...], *values: Any) -> Any:
        context.fused = fused
        context.keywords = keywords
        context.constants = [None if isinstance(value, Tensor) else value for value in values]
        context.save_for_backward(
            *(value if isinstance(value, Tensor) else None for value in values)
        )
        return fused.forward(fused.function, keywords, values)

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        values = []
        for tensor, constant in zip(context.saved_tensors, context.constants, strict=True):
            values.append(constant if tensor is None else tensor)
        is_wanted = context.needs_input_grad[2:]
        arguments = (context.fused.function, context.keywords, values, is_wanted, grad_outputs)
        return None, None, *context.fused.backward(*arguments)


def _with_keywords(
    function: Callable[..., Any], keywords: tuple[str, ...], values: Sequence[Any]
) -> Any:
    """Call the function. The last of the values belong to the keywords."""
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))


def _gradients(
    function: Callable[..., Any],
    keywords: tuple[str, ...],
    values: Sequence[Any],
    is_wanted: Sequence[bool],
    grad_outputs: tuple[Tensor, ...],
) -> tuple[Tensor | None, ...]:
    """Return the gradient of each wanted value, given those of the function's outputs."""
    # All are followed, since an output that depends on none of the wanted ones would be an error.
    # The compiler drops the work for the others.
    places = []
    for place, value in enumerate(values):
        if isinstance(value, Tensor) and value.is_floating_point():
            places.append(place)

    def outputs_of(*inputs: Tensor) -> tuple[Tensor, ...]:
        changed = list(values)
        for place, tensor in zip(places, inputs, strict=True):
            changed[place] = tensor
        return tuple(tree_leaves(_with_keywords(function, keywords, changed)))

    _, backward = pull_back(outputs_of, [values[place] for place in places])
    gradients = dict(zip(places, backward(grad_outputs), strict=True))
    return tuple(gradients[place] if wanted else None for place, wanted in enumerate(is_wanted))


def pull_back(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    """Return the function's outputs, and a function from their gradients to the inputs'."""
    if torch.compiler.is_compiling():  # it can trace only this form
        outputs, backward = torch.func.vjp(function, *inputs)[:2]
        return outputs, backward
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        # The hooks of torch's FLOP and memory counters would fail on leaves.
        outputs = function(*(leaf.view_as(leaf) for leaf in leaves))
    return outputs, functools.partial(torch.autograd.grad, outputs, leaves, materialize_grads=True)
