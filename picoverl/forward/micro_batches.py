"""From a whole batch to this rank's packed micro-batches, and from their outputs back."""

import itertools
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.distributed import Mesh
from picoverl.forward import sequence_parallel
from picoverl.forward.packing import (
    Budget,
    Pack,
    Sample,
    default_tokens,
    plan_micro_batches,
    prompt_key,
)
from picoverl.forward.prefixes import SHORTEST, common_length
from picoverl.protocols import Batch

# These outputs have K entries for each token, one for each of a teacher's likeliest tokens.
ABOUT_THE_TOP = {
    "top_ids": torch.int64,
    "top_log_probs": torch.float32,
    "log_probs_at_top": torch.float32,
}


def zeros(name: str, batch: Batch, top_k: int) -> Tensor:
    """[B, T] or [B, T, K], as the output of that name is."""
    shape = (*batch.mask.shape, top_k) if name in ABOUT_THE_TOP else batch.mask.shape
    return torch.zeros(shape, dtype=ABOUT_THE_TOP.get(name))


def default_budget(role: str, batch: Batch) -> int:
    prompts = sorted({prompt_key(x.ids): x.ids for x in set(batch.prompts)}.items())
    preamble = common_length(prompts[0][1], prompts[-1][1]) if len(prompts) > 1 else 0
    on_gpu = distributed.device().type == "cuda"
    return default_tokens(role, on_gpu, max(len(ids) for _, ids in prompts), preamble)


def local_rows(batch: Batch, rows: Tensor | None, budget: Budget, mesh: Mesh) -> list[list[int]]:
    """The rows of each micro-batch that this rank runs, among those where `rows` is true.

    Samples are kept together by their prompt's tokens. `batch.group` is the algorithm's to define.
    """
    wanted = range(len(batch)) if rows is None else rows.nonzero()[:, 0].tolist()
    keys = {row: prompt_key(batch.prompts[row].ids) for row in wanted}
    samples, lengths, previous = list[Sample](), batch.lengths.tolist(), torch.zeros(0)
    for number, (_, group) in enumerate(
        itertools.groupby(sorted(keys, key=keys.__getitem__), keys.get)
    ):
        own = list(group)
        ids = batch.prompts[own[0]].ids
        shared = max(0, common_length(ids[:-1], previous[:-1]) - SHORTEST)  # at the least
        samples += [Sample(row, number, len(ids), lengths[row], shared) for row in own]
        previous = ids
    return plan_micro_batches(samples, budget, mesh.size("dp"))[mesh.rank("dp") :: mesh.size("dp")]


def pack(batch: Batch, rows: list[int], with_candidates: bool, mesh: Mesh) -> Pack:
    """With no rows it has one made-up token, since every rank must join FSDP's collectives."""
    token, candidates = torch.zeros(1, dtype=torch.int64), None
    prompts = [batch.prompts[row].ids for row in rows] or [token]
    responses = [batch.response(row) for row in rows] or [token]
    if with_candidates:
        ids = batch.teacher_top_ids
        candidates = ids[rows][batch.is_token(rows)] if rows else ids.new_zeros(1, ids.shape[-1])
    part, parts = mesh.rank("sp"), mesh.size("sp")
    return Pack(
        [0] * len(prompts), prompts, responses, distributed.device(), part, parts, candidates, mesh
    )


def unpack(outputs: Mapping[str, Tensor], packed: Pack, is_token: Tensor) -> dict[str, Tensor]:
    """From an entry for each of this rank's response tokens to [rows, T], with its gradient."""
    device, padded = packed.input_ids.device, {}
    places = tuple(is_token.nonzero().T.to(device, non_blocking=True))
    for name, own in outputs.items():
        flat = sequence_parallel.with_the_other_slices(own, packed)[: len(places[0])]
        padded[name] = flat.new_zeros(*is_token.shape, *flat.shape[1:]).index_put(places, flat)
    return padded


class Outputs:
    """Collects the micro-batches' outputs as [B, T], with zeros in the rows that none had."""

    WAITING = 16  # micro-batches, since each copy to the host waits for the device

    def __init__(self, batch: Batch, names: Collection[str], top_k: int, mesh: Mesh) -> None:
        self.batch = batch
        self.is_reporter = mesh.rank("sp") == mesh.rank("tp") == 0  # one rank for its group
        self.whole = {name: zeros(name, batch, top_k) for name in names}
        self.waiting: list[tuple[list[int], Mapping[str, Tensor]]] = []

    def add(self, rows: list[int], outputs: Mapping[str, Tensor]) -> None:
        self.waiting += [(rows, outputs)] if self.is_reporter else []
        if len(self.waiting) == self.WAITING:
            self._copy()

    def _copy(self) -> None:
        while self.waiting:
            rows, outputs = self.waiting.pop()
            for name, output in outputs.items():
                self.whole[name][rows] = output.cpu()

    def gathered(self) -> dict[str, Tensor]:
        self._copy()
        is_token = self.batch.is_token()
        return {name: distributed.gather_tokens(x, is_token) for name, x in self.whole.items()}
