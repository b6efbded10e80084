"""Ulysses sequence parallelism: a group of ranks shares one packed row.

Each rank holds a slice of the tokens. Only attention needs the full row. So an all-to-all before it
gives each rank all the tokens for some of the heads, and another after it undoes that.
https://arxiv.org/abs/2309.14509
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from picoverl.distributed import Mesh
from picoverl.forward.attention import AttentionOptions, Layout
from picoverl.forward.packing import Pack
from picoverl.forward.recurrent import Step


class UlyssesAttention:
    """The layout of this rank's slice of the row, given the layout of the full row."""

    def __init__(self, full_layout: Layout, mesh: Mesh) -> None:
        self.full_layout = full_layout
        self.mesh = mesh
        self.ranks = mesh.size("sp")

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        heads, kv_heads = q.shape[1], k.shape[1]
        if kv_heads % self.ranks:
            # Give every query head its own keys, and add empty heads until they divide evenly.
            k = k.repeat_interleave(heads // kv_heads, dim=1)
            v = v.repeat_interleave(heads // kv_heads, dim=1)
            padding = (0, 0, 0, 0, 0, -heads % self.ranks)
            q, k, v = F.pad(q, padding), F.pad(k, padding), F.pad(v, padding)
        if options.sinks is not None:
            sinks = F.pad(options.sinks, (0, q.shape[1] - heads))
            options = options._replace(sinks=self._local_part(sinks))

        q, k, v = self._exchange(q), self._exchange(k), self._exchange(v)
        output = self.full_layout.attend(layer, q, k, v, options)
        return self._exchange(output)[:, :, :heads]

    def recur(self, layer: nn.Module, step: Step, hidden: Tensor) -> Tensor:
        """Run a recurrent layer on the full row on every rank, and return this rank's slice."""
        slices = _AllToAll.apply(hidden.expand(self.ranks, -1, -1), self.mesh)
        output = self.full_layout.recur(layer, step, slices.flatten(0, 1)[None])
        return self._local_part(output[0])[None]

    def _exchange(self, x: Tensor) -> Tensor:
        """Scatter dimension 1 and gather dimension 2: [1, a, b, D] to [1, a / ranks, b * ranks, D].

        Those are heads and tokens in the inputs of attention, and tokens and heads in its output.
        """
        received = _AllToAll.apply(x[0].unflatten(0, (self.ranks, -1)), self.mesh)
        return received.transpose(0, 1).flatten(1, 2)[None]

    def _local_part(self, full: Tensor) -> Tensor:
        return full.chunk(self.ranks)[self.mesh.rank("sp")]


class _AllToAll(torch.autograd.Function):
    """Sends row i to rank i. That is its own inverse, so the backward pass does the same."""

    @staticmethod
    def forward(context: Any, rows: Tensor, mesh: Mesh) -> Tensor:
        context.mesh = mesh
        rows = rows.contiguous()
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=mesh.group("sp"))
        return received

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.forward(context, gradients[0], context.mesh), None


def gather_outputs(local_output: Tensor, pack: Pack) -> Tensor:
    """Return an output for every response token of the pack, since a loss may need full responses.

    Every rank of the group computes the same loss, and takes the gradient of its own tokens only.
    """
    start = pack.targets_before
    end = start + len(local_output)
    gathered = local_output.new_zeros(end + pack.targets_after, *local_output.shape[1:])
    gathered[start:end] = local_output.detach()
    dist.all_reduce(gathered, group=pack.mesh.group("sp"))
    return torch.cat([gathered[:start], local_output, gathered[end:]])
