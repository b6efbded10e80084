"""Ulysses sequence parallelism (SP): a group of ranks shares one packed row.

Each rank holds a slice of the tokens. Only attention needs the whole row, so an all-to-all before
it turns some of the tokens with all heads into all the tokens with some of the heads, and another
after it turns them back. https://arxiv.org/abs/2309.14509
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


class _AllToAll(torch.autograd.Function):
    """Row i goes to rank i. It is its own inverse, and so its own backward step."""

    @staticmethod
    def forward(context: Any, rows: Tensor, mesh: Mesh) -> Tensor:
        rows, context.mesh = rows.contiguous(), mesh
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=mesh.group("sp"))
        return received

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.forward(context, gradients[0], context.mesh), None


class UlyssesAttention:
    """A layout for a slice of the row, given one for the whole row."""

    def __init__(self, whole: Layout, ranks: int, mesh: Mesh | None = None) -> None:
        self.whole = whole
        self.ranks, self.mesh = ranks, mesh or Mesh(sp=ranks)

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        heads = q.shape[1]
        if k.shape[1] % self.ranks:  # then every query head gets its own keys, and spares fill up
            k, v = (each.repeat_interleave(heads // k.shape[1], dim=1) for each in (k, v))
            q, k, v = (F.pad(each, (0, 0, 0, 0, 0, -heads % self.ranks)) for each in (q, k, v))
        if options.sinks is not None:
            sinks = F.pad(options.sinks, (0, q.shape[1] - heads))
            options = options._replace(sinks=self._own_part(sinks))
        q, k, v = map(self._whole_row, (q, k, v))
        output = self.whole.attend(layer, q, k, v, options)
        received = _AllToAll.apply(output[0].unflatten(0, (self.ranks, -1)), self.mesh)
        own_slice: Tensor = received.transpose(0, 1).flatten(1, 2)
        return own_slice[None, :, :heads]

    def recur(self, layer: nn.Module, step: Step, hidden: Tensor) -> Tensor:
        """Every rank runs the layer on the whole row, and keeps its slice of the output."""
        row = _AllToAll.apply(hidden.expand(self.ranks, -1, -1), self.mesh).flatten(0, 1)
        return self._own_part(self.whole.recur(layer, step, row[None])[0])[None]

    def _own_part(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.ranks)[self.mesh.rank("sp")]

    def _whole_row(self, own_slice: Tensor) -> Tensor:
        received: Tensor = _AllToAll.apply(own_slice[0].unflatten(0, (self.ranks, -1)), self.mesh)
        return received.transpose(0, 1).flatten(1, 2)[None]


def with_the_other_slices(own: Tensor, pack: Pack) -> Tensor:
    """An output for every response token, since a loss may need whole responses.

    Every rank of the group works out the same loss, and takes the gradient of its own tokens.
    """
    if pack.parts == 1:
        return own
    before, after = pack.targets_elsewhere
    everyone = own.new_zeros(before + len(own) + after, *own.shape[1:])
    everyone[before : before + len(own)] = own.detach()
    dist.all_reduce(everyone, group=pack.mesh.group("sp"))
    return torch.cat([everyone[:before], own, everyone[before + len(own) :]])
