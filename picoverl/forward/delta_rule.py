"""The gated delta rule, on sequences of any lengths that lie end to end.

Each head has a memory M, a matrix from keys to values. A token decays it by exp(g), and moves its
value for the key k towards v, by a step of size beta:
    M = exp(g) M;   u = beta (v - k M);   M = M + k' u;   output = q M

q and k are [1, tokens, key heads, key size], v is [1, tokens, heads, value size], and g and beta
are [1, tokens, heads]. The memories are [sequences, heads, key size, value size], in float32.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from picoverl.errors import first_line, notice

CHUNK = 64  # the tokens that are solved for together, here and in flash-linear-attention
KERNEL_DEVICES = ("cuda",)
TOKENS_PER_MEMORY = 256  # with fewer in a sequence, its memory is no small part of what is saved
KERNEL_TOLERANCE = 0.05  # relative; the kernel multiplies in 16 bits


def indices_on(device: torch.device, indices: Sequence[Any]) -> Tensor:
    """Copy integers to the device without waiting for it."""
    return torch.tensor(indices, dtype=torch.int64).to(device, non_blocking=True)


class _Chunks(NamedTuple):
    """The first chunk of every sequence, then the second of those that have one, and so on."""

    counts: list[int]  # of the first chunks, of the second, and so on
    tokens: Tensor  # [chunks, chunk size]; -1 is padding
    places: Tensor  # [tokens]; where each token is among the chunks


class Sequences:
    """The lengths of some sequences, longest first. All layers share the indices made here."""

    def __init__(self, lengths: list[int], keeps_memories: bool, device: torch.device) -> None:
        self.lengths = lengths
        self.keeps_memories = keeps_memories
        self.device = device
        self.starts = [0, *itertools.accumulate(lengths)]

    @functools.cached_property
    def kernel_arguments(self) -> dict[str, Tensor]:
        """Describe the sequences to the kernel. It would wait for the device to list the chunks."""
        chunks = []
        for number, length in enumerate(self.lengths):
            chunks += [(number, chunk) for chunk in range(math.ceil(length / CHUNK))]
        return {
            "cu_seqlens": indices_on(self.device, self.starts),
            "cu_seqlens_cpu": torch.tensor(self.starts),
            "chunk_indices": indices_on(self.device, chunks),
        }

    @functools.cached_property
    def chunks(self) -> _Chunks:
        """Cut the sequences into chunks, of which only each one's last is padded."""
        size = min(CHUNK, self.lengths[0])
        counts = []
        tokens: list[list[int]] = []
        places = [0] * self.starts[-1]
        for offset in range(0, self.lengths[0], size):
            counts.append(sum(length > offset for length in self.lengths))
            for number in range(counts[-1]):
                start = self.starts[number] + offset
                length = min(size, self.lengths[number] - offset)
                first_place = size * len(tokens)
                places[start : start + length] = range(first_place, first_place + length)
                tokens.append([*range(start, start + length), *[-1] * (size - length)])
        return _Chunks(counts, indices_on(self.device, tokens), indices_on(self.device, places))


def delta_rule_from(
    inputs: Sequence[Tensor], table: Tensor, entries: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor | None]:
    """Return the outputs for (q, k, v, g, beta), and the last memories if they are kept.

    Each sequence starts from its entry in a table of memories. The queries and keys are normalised
    here.
    """
    q, _, v = inputs[:3]
    kernel = kernel_for(q.device, q.dtype, q.shape[2:], v.shape[2:])

    def run(table: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        memories = table.index_select(0, entries)
        if kernel is None:
            return _in_chunks(inputs, memories, sequences)
        return _by_kernel(kernel, inputs, memories, sequences)

    # Otherwise this would save several times what the memory's estimate allows for the block.
    is_short = sequences.starts[-1] < TOKENS_PER_MEMORY * len(sequences.lengths)
    if kernel is None or is_short:
        return checkpoint(run, table, *inputs, use_reentrant=False, preserve_rng_state=False)
    return run(table, *inputs)


def _by_kernel(
    kernel: Callable[..., Any], inputs: Sequence[Tensor], memories: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta = inputs
    output, last_memories = kernel(
        q,
        k,
        v,
        g=g,
        beta=beta,
        initial_state=memories,
        output_final_state=sequences.keeps_memories,
        use_qk_l2norm_in_kernel=True,
        **sequences.kernel_arguments,
    )
    return output, last_memories


@functools.cache
def kernel_for(
    device: torch.device, dtype: torch.dtype, key_shape: torch.Size, value_shape: torch.Size
) -> Callable[..., Any] | None:
    """Return flash-linear-attention's kernel if it works on such heads, or say once why not."""
    if device.type not in KERNEL_DEVICES:
        return None
    try:
        module = importlib.import_module("fla.ops.gated_delta_rule")
        kernel: Callable[..., Any] = module.chunk_gated_delta_rule
        with _outside_the_models_pass():
            _compare_with_plain(kernel, device, dtype, key_shape, value_shape)
    except Exception as error:  # a package that does not suit Triton may raise anything
        notice(
            "note: Gated DeltaNet layers run in plain PyTorch, which is much slower on a GPU "
            f"({first_line(error)}). They need a working `fla` extra."
        )
        return None
    return kernel


@contextmanager
def _outside_the_models_pass() -> Iterator[None]:
    """Record gradients, unseen by any checkpoint that the caller is in."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _compare_with_plain(
    kernel: Callable[..., Any],
    device: torch.device,
    dtype: torch.dtype,
    key_shape: torch.Size,
    value_shape: torch.Size,
) -> None:
    """Raise unless the kernel's results and gradients are those of `_in_chunks`."""
    sequences = Sequences([CHUNK + 6, 5], keeps_memories=True, device=device)
    tokens, (heads, value_size) = sequences.starts[-1], value_shape
    generator = torch.Generator().manual_seed(0)

    def random(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    inputs = [random(dtype, 1, tokens, *shape) for shape in (key_shape, key_shape, value_shape)]
    inputs.append(-0.1 * random(torch.float32, 1, tokens, heads).abs())
    inputs.append(random(dtype, 1, tokens, heads).sigmoid())
    memories = random(torch.float32, 2, heads, key_shape[1], value_size)
    leaves = [tensor.requires_grad_() for tensor in (*inputs, memories)]
    grad_outputs = (random(dtype, *inputs[2].shape), random(torch.float32, *memories.shape))

    def with_gradients(results: Any) -> list[Tensor]:
        gradients = torch.autograd.grad(results, leaves, grad_outputs)
        return [tensor.detach().float() for tensor in (*results, *gradients)]

    actual = with_gradients(_by_kernel(kernel, inputs, memories, sequences))
    expected = with_gradients(_in_chunks(inputs, memories, sequences))
    for by_kernel, plain in zip(actual, expected, strict=True):
        error = float((by_kernel - plain).norm() / plain.norm())
        if not error < KERNEL_TOLERANCE:  # NaN fails too
            raise RuntimeError(f"the kernel is {error:.1e} off the plain rule")


def _in_chunks(
    inputs: Sequence[Tensor], memories: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor | None]:
    """Compute the rule in plain PyTorch: all chunks at once, but for the memory between them.

    Tensors here are [chunks * heads, chunk size, ...], in float32.
    """
    chunks, heads = sequences.chunks, memories.shape[1]

    def cut(x: Tensor) -> Tensor:
        x = x[0].index_select(0, chunks.tokens.clamp(min=0).flatten())
        x = x.unflatten(0, chunks.tokens.shape).transpose(1, 2)
        if x.shape[1] < heads:
            x = x.repeat_interleave(heads // x.shape[1], dim=1)
        return x.flatten(0, 1).float()

    q, k, v, g, beta = map(cut, inputs)
    q = _unit_length(q) * q.shape[-1] ** -0.5
    k = _unit_length(k)
    # With no decay and no step, padding leaves the memory exactly as it is.
    is_padding = (chunks.tokens < 0).repeat_interleave(heads, dim=0)
    beta = beta.masked_fill(is_padding, 0.0)[..., None]
    g = g.masked_fill(is_padding, 0.0)[..., None]

    # decays[i, j] is the decay from token j to token i, and 0 if j is the later one. Each has its
    # own sum, since a difference of two running sums would lose digits.
    decays = g.expand(-1, -1, g.shape[1]).tril(-1).cumsum(1).exp().tril()
    since_start = g.cumsum(1).exp()
    until_end = decays[:, -1, :, None]

    # A token's u depends on the earlier ones of its chunk, which makes a triangular system. Its
    # solution is linear in the memory at the chunk's start: u = from_values - from_memory M.
    system = (beta * k) @ k.mT * decays
    right_sides = beta * torch.cat([v, since_start * k], -1)
    solved = torch.linalg.solve_triangular(system, right_sides, upper=False, unitriangular=True)
    from_values, from_memory = solved.split([v.shape[-1], k.shape[-1]], -1)

    per_chunk = (from_values, from_memory, since_start * q, until_end * k, since_start[:, -1:])
    sizes = [count * heads for count in chunks.counts]
    updates, recalled, last_memories = _scan(per_chunk, sizes, memories.flatten(0, 1))

    output = torch.baddbmm(recalled, q @ k.mT * decays, updates).to(inputs[2].dtype)
    output = output.unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1)
    output = output.index_select(0, chunks.places)[None]
    if not sequences.keeps_memories:
        return output, None
    return output, torch.cat(last_memories).view_as(memories)


def _scan(
    per_chunk: Sequence[Tensor], sizes: list[int], memory: Tensor
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Carry the memories through the first chunks, then the second, and so on.

    Return each token's u, what its query reads from earlier chunks, and the last memories in parts.
    """
    updates, recalled, finished = [], [], []
    steps = zip(*(x.split(sizes) for x in per_chunk), strict=True)
    for from_values, from_memory, queries, keys, decay in steps:
        if len(queries) < len(memory):  # the shortest sequences have ended
            memory, ended = memory.split([len(queries), len(memory) - len(queries)])
            finished.append(ended)
        update = torch.baddbmm(from_values, from_memory, memory, alpha=-1)
        updates.append(update)
        recalled.append(torch.bmm(queries, memory))
        memory = torch.baddbmm(decay * memory, keys.mT, update)
    return torch.cat(updates), torch.cat(recalled), [memory, *reversed(finished)]


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
