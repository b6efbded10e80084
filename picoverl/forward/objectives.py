"""Check, with autograd, the assumptions that the update makes about a loss.

The update takes two shortcuts. Each micro-batch backpropagates its own part of the loss, which is
right only if the loss is a sum over samples. And samples that should have no gradient get no
backward pass. A fork may add any term to the loss, so both are tested on the loss itself.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.forward import packing

if TYPE_CHECKING:
    from algos import Tensors
    from data import Batch
    from workers import Objective

MIN_CHUNKS = 4  # a batch with fewer is measured all at once


def is_sum_over_samples(
    objective: Objective, batch: Batch, rows: Tensor, names: Collection[str], top_k: int
) -> bool:
    """Return whether a few samples have the same gradient together as in two halves.

    The samples are mostly among `rows`, and their outputs are made up. A loss that subtracts a
    mean over the batch, for example, fails this test.
    """
    with_gradient = rows.nonzero()[:, 0].tolist()
    if not with_gradient or len(batch) == 1:
        return True
    probe = batch.select(sorted({0, *with_gradient[:2], *with_gradient[-2:], len(batch) - 1}))
    outputs = made_up_outputs(probe, names, top_k)
    together, _ = output_gradients(objective, probe, outputs)

    for start in (0, 1):
        half = list(range(start, len(probe), 2))
        apart, _ = output_gradients(objective, probe.select(half), _select(outputs, half))
        for name, gradient in apart.items():
            expected = together.get(name, torch.zeros_like(outputs[name]))[half]
            if not torch.allclose(gradient, expected, rtol=1e-4, atol=1e-10, equal_nan=True):
                return False
    return True


def made_up_outputs(batch: Batch, names: Collection[str], top_k: int) -> Tensors:
    generator = distributed.generator("probe")
    outputs = {}
    for name in names:
        noise = packing.zero_output(name, batch, top_k).uniform_(0.1, 0.2, generator=generator)
        if name.endswith("log_probs"):  # near the engine's, so that no clip hides the gradient
            outputs[name] = batch.rollout_log_probs - noise / 1000
        elif name in packing.TOP_K_OUTPUTS:
            outputs[name] = (noise / top_k).log()
        else:
            outputs[name] = noise
    return outputs


def search_for_gradients(
    objective: Objective, batch: Batch, outputs: Tensors, among: Tensor
) -> Tensor:
    """Return [B]: true where a row of `among` has a gradient. The ranks share the work."""
    rows_per_chunk = distributed.row_chunks(batch.mask)[0].stop
    chunks = among.nonzero()[:, 0].split(rows_per_chunk)
    found = torch.zeros(len(batch), dtype=torch.int64)
    for index in distributed.share(len(chunks)):
        rows = chunks[index].tolist()
        chunk = batch.select(rows)
        gradients, _ = output_gradients(objective, chunk, _select(outputs, rows))
        found[rows] = has_gradient(gradients, chunk).long()
    return distributed.total(found).bool()


def output_gradients(
    objective: Objective, batch: Batch, outputs: Tensors
) -> tuple[Tensors, Tensors]:
    """Return the loss's gradient at each model output that it reads, and the loss's metrics."""
    leaves = {name: output.detach().requires_grad_() for name, output in outputs.items()}
    loss, metrics = objective(batch, leaves)
    if loss.requires_grad:
        loss.backward()
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return gradients, {name: torch.as_tensor(value).detach() for name, value in metrics.items()}


def has_gradient(gradients: Tensors, batch: Batch) -> Tensor:
    """Return [B]: true where any token of the sample has a gradient other than 0."""
    is_token = batch.is_token()
    rows = torch.zeros(len(batch), dtype=torch.bool)
    for gradient in gradients.values():
        is_nonzero = (gradient != 0).view(*is_token.shape, -1).any(-1)
        rows |= (is_nonzero & is_token).any(-1)
    return rows


def _select(outputs: Tensors, rows: list[int]) -> Tensors:
    return {name: output[rows] for name, output in outputs.items()}


def loss_metrics(
    objective: Objective, batch: Batch, outputs: Tensors, reductions: Mapping[str, str]
) -> Tensors:
    """Return the metrics that a loss reports for these outputs. All ranks call it together."""

    def measure(chunk: Batch, outputs: Tensors) -> Tensors:
        _, metrics = objective(chunk, outputs)
        return metrics

    return metrics_in_chunks(measure, batch, outputs, reductions)


def metrics_in_chunks(
    measure: Callable[[Batch, Tensors], Tensors],
    batch: Batch,
    outputs: Tensors,
    reductions: Mapping[str, str],
) -> Tensors:
    """Return `measure(batch, outputs)`, computed a few rows at a time. All ranks call it together.

    On a whole large batch, the temporaries would take more memory than the batch does, and every
    rank would repeat the work. `reductions` says how each metric's chunks combine: by "sum", "max",
    or "mean" over the tokens in the mask. If one is not listed, the whole batch is measured.
    """
    chunks = distributed.row_chunks(batch.mask)
    if len(chunks) < MIN_CHUNKS:
        return measure(batch, outputs)

    device = distributed.device()
    local_results = []
    for index in distributed.share(len(chunks)):
        rows = list(range(len(batch))[chunks[index]])
        on_device = {name: x[rows].to(device, non_blocking=True) for name, x in outputs.items()}
        metrics = measure(batch.select(rows).to(device), on_device)
        local_results.append(metrics)
        if not metrics.keys() <= reductions.keys():
            break
    results = distributed.gather_lists(_as_floats(local_results, device))
    names = results[0].keys()
    if not names <= reductions.keys() or any(result.keys() != names for result in results):
        return measure(batch, outputs)

    tokens = torch.stack([batch.mask[chunk].count_nonzero() for chunk in chunks])
    combined = {}
    for name in names:
        values = torch.tensor([result[name] for result in results], dtype=torch.float64)
        if reductions[name] == "sum":
            combined[name] = values.sum()
        elif reductions[name] == "max":
            combined[name] = values.max()
        elif reductions[name] == "mean":
            combined[name] = (values * tokens).sum() / tokens.sum().clamp(min=1)
        else:
            raise ValueError(
                f"algos.METRIC_REDUCTIONS has {reductions[name]!r} for {name}. "
                "Use 'sum', 'max' or 'mean'."
            )
    return combined


def _as_floats(results: list[Tensors], device: torch.device) -> list[dict[str, float]]:
    """Read all the chunks' metrics in one copy, since each copy waits for the device."""
    if not any(results):
        return [{} for _ in results]
    values = []
    for metrics in results:
        for value in metrics.values():  # a fork's may be a number, or be on the host
            number = torch.as_tensor(value, dtype=torch.float64).reshape(())
            values.append(number.to(device, non_blocking=True))
    floats = iter(torch.stack(values).tolist())
    return [{name: next(floats) for name in metrics} for metrics in results]
