"""Asks a loss what it depends on, so that no shortcut of the update rests on an assumption."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TypeVar

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.forward import micro_batches, pieces
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Batch

B = TypeVar("B", bound=Batch)
Tensors = dict[str, Tensor]
Objective = Callable[[B, Tensors], tuple[Tensor, Tensors]]  # a loss and its metrics
MicroLoss = Callable[[list[int], Tensors], Tensor]  # of some rows, and their outputs


def output_gradients(
    objective: Objective[B], batch: B, outputs: Tensors
) -> tuple[Tensors, Tensors]:
    """The loss's gradient at each of the model's outputs that it reads, and its metrics."""
    leaves = {name: output.detach().requires_grad_() for name, output in outputs.items()}
    loss, metrics = objective(batch, leaves)
    if loss.requires_grad:
        loss.backward()
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return gradients, {name: torch.as_tensor(value).detach() for name, value in metrics.items()}


def rows_with_gradient(gradients: Tensors, batch: Batch) -> Tensor:
    rows, is_token = torch.zeros(len(batch), dtype=torch.bool), batch.is_token()
    for gradient in gradients.values():
        rows |= ((gradient != 0).view(*is_token.shape, -1).any(-1) & is_token).any(-1)
    return rows


def review(
    objective: Objective[B], batch: B, outputs: Tensors, done: Tensor
) -> tuple[Tensors, Tensor, MicroLoss | None]:
    """The loss's metrics, and the rows that have a gradient and are not `done`.

    If any row is done, the loss is a sum over samples. Otherwise it may not be, and the third
    result stands for some rows' part of it, by the chain rule.
    """
    if done.any():
        metrics = pieces.metrics(lambda some, own: objective(some, own)[1], batch, outputs)
        return metrics, _with_gradient_among(~done, objective, batch, outputs), None
    gradients, metrics = output_gradients(objective, batch, outputs)

    def chain_rule(rows: list[int], own: Tensors) -> Tensor:
        terms = [own[name] * x[rows].to(distributed.device()) for name, x in gradients.items()]
        return torch.stack([term.sum() for term in terms]).sum()

    return metrics, rows_with_gradient(gradients, batch), chain_rule


def _with_gradient_among(
    rows: Tensor, objective: Objective[B], batch: B, outputs: Tensors
) -> Tensor:
    found, size = (
        torch.zeros(len(batch), dtype=torch.int64),
        distributed.row_chunks(batch.mask)[0].stop,
    )
    cuts = rows.nonzero()[:, 0].split(size) if rows.any() else ()
    for some in (cuts[index].tolist() for index in distributed.share(len(cuts))):
        part, own = batch.select(some), {name: x[some] for name, x in outputs.items()}
        found[some] = rows_with_gradient(output_gradients(objective, part, own)[0], part).long()
    return distributed.total(found).bool()


def is_sum_over_samples(
    objective: Objective[B], batch: B, rows: Tensor, names: Collection[str], top_k: int
) -> bool:
    """Whether splitting a few of `rows` leaves the gradient as it is, at made-up outputs.

    Only then may each micro-batch take the loss by itself. A mean over the batch is no such sum.
    """
    live = rows.nonzero()[:, 0].tolist()
    if not live or len(batch) == 1:
        return True
    some = batch.select(sorted({*live[:2], *live[-2:], 0, len(batch) - 1}))
    generator, outputs = distributed.generator("probe"), {}
    for name in names:
        noise = micro_batches.zeros(name, some, top_k).uniform_(0.1, 0.2, generator=generator)
        if name == "log_probs":  # near the engine's, where no clip hides the gradient
            outputs[name] = some.rollout_log_probs - noise / 1000
        else:
            outputs[name] = (noise / top_k).log() if name in micro_batches.ABOUT_THE_TOP else noise
    whole, _ = output_gradients(objective, some, outputs)
    for half in (list(range(start, len(some), 2)) for start in (0, 1)):
        own = {name: output[half] for name, output in outputs.items()}
        for name, part in output_gradients(objective, some.select(half), own)[0].items():
            expected = whole.get(name, 0 * outputs[name])[half]
            if not torch.allclose(part, expected, rtol=1e-4, atol=1e-10, equal_nan=True):
                return False
    return True
