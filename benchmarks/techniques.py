"""Turns picoverl's techniques off, one at a time, to show what each is worth."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import config
import rollout
from data import Batch
from picoverl.engines import fusing
from picoverl.engines.decoding import SharedPromptDecoder
from picoverl.forward import cpu
from picoverl.forward import head
from picoverl.forward import micro_batches
from picoverl.forward import packing
from picoverl.forward import packing
from picoverl.forward import model as forward
from picoverl.models import shards
from picoverl.run import memory


@contextmanager
def _own_prompt_in_training() -> Iterator[None]:
    """No two prompts count as alike."""
    numbers = itertools.count()

    def uncut(sequences: Any) -> Any:
        return [[(next(numbers), len(each))] for each in sequences]

    def alone(*given: Any) -> packing.Sample:
        return packing.Sample(given[0], given[0], *given[2:4])

    with mock.patch.object(micro_batches, "Sample", alone), _in_training_alone(uncut):
        yield


def _in_training_alone(cuts: Any) -> Any:
    def row(*given: Any) -> packing.Row:
        with mock.patch.object(prefixes, "cuts", cuts):
            return packing.Row(*given)

    return mock.patch.object(packing, "Row", row)


class _OwnPromptDecoder(SharedPromptDecoder):
    def __init__(self, model: Any, prompts: Any, prompt_of_row: Tensor, *more: Any) -> None:
        copies = [prompts[index] for index in prompt_of_row]
        super().__init__(model, copies, torch.arange(len(copies)), *more)

    def _packs(self) -> Iterator[list[int]]:
        return ([index] for index in range(len(self.prompts)))


def _finished_rows_kept() -> Any:
    complete = rollout.BuiltinEngine.complete

    def to_the_longest(engine: Any, requests: Any, sampling: Any) -> Any:
        longest = max(request.max_tokens for request in requests)
        longer = [each._replace(max_tokens=longest) for each in requests]
        whole = filter(None, complete(engine, longer, sampling))
        ends = zip(whole, (request.max_tokens for request in requests), strict=True)
        return [rollout.Response(x.ids[:end], x.log_probs[:end], True) for x, end in ends]

    return mock.patch.object(rollout.BuiltinEngine, "complete", to_the_longest)


def _whole_logits(model: Any, hidden: Tensor, ids: Tensor, wanted: head.HeadOptions) -> Any:
    return head.token_statistics(head.head_logits(model, hidden), ids, wanted)


def _old_policy_pass() -> Any:
    plan = config.make_plan
    return mock.patch.object(
        config, "make_plan", lambda *given: replace(plan(*given), old_policy_pass="it is forced")
    )


@contextmanager
def _padded_pass() -> Iterator[None]:
    """The usual way: a row for each sample, the model's own attention, and all its logits."""
    make_pack = micro_batches.pack

    def with_rows(batch: Batch, rows: list[int], *more: Any) -> Any:
        pack: Any = make_pack(batch, rows, *more)
        whole = [torch.cat([batch.prompts[row].ids, batch.response(row)]) for row in rows]
        pack.rows = pad_sequence(whole, batch_first=True).to(pack.input_ids.device)
        starts = torch.tensor([len(batch.prompts[row].ids) - 1 for row in rows])[:, None]
        offsets = torch.arange(pack.rows.shape[1]) - starts
        pack.predicts = (offsets >= 0) & (offsets < batch.lengths[rows, None])
        return pack

    def own_pass(module: Any, pack: Any) -> Any:
        module.model.set_attn_implementation("sdpa")
        return module.model(input_ids=pack.rows, use_cache=False)[0][pack.predicts]

    def policy(module: Any, pack: Any, names: Any) -> Any:
        outputs = head.token_statistics(own_pass(module, pack).float(), pack.targets, module.wanted)
        return {name: outputs[name] for name in names}

    with (
        mock.patch.object(micro_batches, "pack", with_rows),
        mock.patch.object(forward.TokenModel, "hidden", own_pass),
        mock.patch.object(forward.PolicyModel, "forward", policy),
        _own_prompt_in_training(),
    ):
        yield


SWITCHES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "": nullcontext,
    "a prompt computed once in training": _own_prompt_in_training,
    "a prompt computed once in generation": lambda: mock.patch.object(
        rollout, "SharedPromptDecoder", _OwnPromptDecoder
    ),
    "the chunked head": lambda: mock.patch.object(forward, "chunked_statistics", _whole_logits),
    "leaving out the old-policy pass": _old_policy_pass,
    "products through oneDNN": lambda: mock.patch.multiple(
        cpu, onednn_is_faster=lambda: False, can_reorder=lambda _: False
    ),
    "recomputing no more than needed": lambda: mock.patch.object(memory, "HOST_SHARE", 0),
    "sparing one rank FSDP's copies": lambda: mock.patch.object(
        sharding, "InPlace", lambda _: None
    ),
    "fused products in generation": lambda: mock.patch.object(fusing, "SIBLINGS", ()),
    "dropping finished rows": _finished_rows_kept,
    "the packed pass": _padded_pass,
}
