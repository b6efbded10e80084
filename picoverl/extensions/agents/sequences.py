"""Runs a model on episodes that are several token sequences. Only this file cuts a row apart.

Each sequence becomes a row of another batch, which the workers take like any other: they pack
common prefixes once, and keep to their budget however long an episode is. The outputs are then put
back into the episodes' rows.
"""

import itertools
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import algos
from algos import Tensors
from data import Batch
from picoverl import distributed
from picoverl.forward import objectives, packing
from picoverl.forward.packing import Budget
from workers import Learner, MicroLoss, Objective, Worker

PROBED_EPISODES = 4
PROBED_SHIFTS = (0.01, 0.3, -0.3)  # within and beyond the usual ranges of clipping


class Cut:
    """A batch of episodes, and `batch`: the same tokens with a row for each sequence."""

    def __init__(self, episodes: Batch) -> None:
        rows, prompts, columns = [], [], []
        for row, prompt in enumerate(episodes.prompts):
            for prompt_ids, own_columns in episodes.sequences_of(row):
                rows.append(row)
                prompts.append(replace(prompt, ids=prompt_ids))
                columns.append(own_columns)
        self.shape = episodes.mask.shape
        self.rows = torch.tensor(rows)  # the episode of each sequence
        self.columns = pad_sequence(columns, batch_first=True, padding_value=-1)

        own: dict[str, Any] = {"sequences": None, "sequence_prompts": None}
        for spec in fields(episodes):
            values = getattr(episodes, spec.name)
            if isinstance(values, Tensor) and values.shape[:2] == self.shape:
                own.setdefault(spec.name, self.apart(values, -1 if spec.name == "turns" else 0))
        # Those fields are left out of `select`, which would copy a whole row for each sequence.
        blank: dict[str, Any] = dict.fromkeys(own)
        others = replace(episodes, **blank).select(rows)
        self.batch = replace(others, **own, prompts=prompts, lengths=(self.columns >= 0).sum(1))

    def apart(self, values: Tensor, padding: int = 0) -> Tensor:
        """Turn the episodes' [B, T, ...] values into the sequences'."""
        cut = values[self.rows[:, None], self.columns]
        cut[self.columns < 0] = padding
        return cut

    def joined(self, outputs: Tensors, sequences: list[int], episodes: list[int]) -> Tensors:
        """Turn some sequences' outputs into rows of their episodes, with 0 at all other tokens."""
        places = torch.searchsorted(torch.tensor(episodes), self.rows[sequences])
        columns = self.columns[sequences]
        row, position = (columns >= 0).nonzero().T
        index = torch.stack([row, position, places[row], columns[row, position]])
        joined = {}
        for name, output in outputs.items():
            on_device = index.to(output.device, non_blocking=True)
            zeros = output.new_zeros(len(episodes), self.shape[1], *output.shape[2:])
            joined[name] = zeros.index_put(tuple(on_device[2:]), output[tuple(on_device[:2])])
        return joined

    def all_joined(self, outputs: Tensors) -> Tensors:
        return self.joined(outputs, list(range(len(self.rows))), list(range(self.shape[0])))


def run(
    worker: Worker,
    batch: Batch,
    names: tuple[str, ...],
    budget: Budget,
    loss: MicroLoss | None,
    rows: Tensor | None,
) -> Tensors:
    """Do as `Worker.run`. A `loss` may get part of an episode, so it must sum over tokens."""
    if not batch.lengths.any():  # every episode has failed before its first call
        top_k = worker.config.distillation.top_k
        return {name: packing.zero_output(name, batch, top_k) for name in names}
    cut = Cut(batch)

    def loss_of_sequences(sequences: list[int], outputs: Tensors) -> Tensor:
        assert loss
        episodes = cut.rows[sequences].unique().tolist()
        return loss(episodes, cut.joined(outputs, sequences, episodes))

    chosen = None if rows is None else rows[cut.rows]
    outputs = worker.run(cut.batch, names, budget, loss_of_sequences if loss else None, chosen)
    return cut.all_joined(outputs)


def backward(
    learner: Learner, mini: Batch, names: tuple[str, ...], objective: Objective, at_once: Tensor
) -> tuple[Tensors, Tensors]:
    """Do as `Learner.backward`, with the gradient and the metrics of whole episodes.

    Most losses are a sum over tokens, so sequences can stand in for the episodes. One that is not,
    such as GSPO with its ratio for a whole sample, takes two passes.
    """
    top_k = learner.config.distillation.top_k
    if not at_once.any() or not is_sum_over_sequences(objective, mini, at_once, names, top_k):
        return learner.backward_in_two_passes(mini, names, objective)

    cut = Cut(mini)
    # A subclass has added its own terms to the objective already.
    outputs, _ = Learner.backward(learner, cut.batch, names, objective, at_once[cut.rows])
    outputs = cut.all_joined(outputs)
    return outputs, objectives.loss_metrics(objective, mini, outputs, algos.METRIC_REDUCTIONS)


def is_sum_over_sequences(
    objective: Objective, batch: Batch, rows: Tensor, names: tuple[str, ...], top_k: int
) -> bool:
    """Return whether a few episodes have the same gradient whole as in their sequences.

    Their advantages and outputs are made up, since real ones may hide a difference by chance.
    """
    assert batch.sequence_prompts
    counts = torch.tensor(list(map(len, batch.sequence_prompts)))
    if counts.max() == 1:
        return True
    with_most = (counts + rows * (counts > 1) * counts.max()).topk(min(PROBED_EPISODES, len(batch)))
    episodes = batch.select(sorted(with_most.indices.tolist()))
    assert episodes.sequences is not None
    old = episodes.rollout_log_probs if episodes.old_log_probs is None else episodes.old_log_probs
    noise = torch.rand(old.shape, generator=distributed.generator("probe"))

    for sign, shift in itertools.product((1, -1), PROBED_SHIFTS):
        probe = replace(episodes, advantages=sign * (noise - 0.25) * episodes.mask)
        cut = Cut(probe)
        outputs = objectives.made_up_outputs(probe, names, top_k)
        if "log_probs" in outputs:  # only the first sequence stays near the old policy
            outputs["log_probs"] = old + noise / 1e4 + shift * (episodes.sequences > 0)
        whole, _ = objectives.output_gradients(objective, probe, outputs)
        cut_outputs = {name: cut.apart(output) for name, output in outputs.items()}
        apart, _ = objectives.output_gradients(objective, cut.batch, cut_outputs)
        if whole.keys() != apart.keys():
            return False
        for name, gradient in cut.all_joined(apart).items():
            if not torch.allclose(gradient, whole[name], rtol=1e-4, atol=1e-10, equal_nan=True):
                return False
    return True
