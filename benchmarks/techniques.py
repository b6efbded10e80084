"""Turn picoverl's techniques off, one at a time, to show what each is worth."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import config
import rollout
from picoverl.engines import decoding
from picoverl.forward import cpu, head, packing
from picoverl.forward import model as forward
from picoverl.run import memory


@contextmanager
def _unshared_prompts_in_training() -> Iterator[None]:
    """Give each sample its own group in the plan, and its own node in the prefix tree."""
    make_sample, make_row = packing.Sample, packing.Row

    def sample(row: int, group: int, prompt_length: int, response_length: int, shared: int) -> Any:
        return make_sample(row, row, prompt_length, response_length)

    def separate_nodes(sequences: Sequence[Tensor]) -> list[list[tuple[int, int]]]:
        return [[(node, len(sequence))] for node, sequence in enumerate(sequences)]

    def row(*arguments: Any, **options: Any) -> packing.Row:
        # The engine calls `cuts` too, and must go on sharing.
        with mock.patch.object(packing, "cuts", separate_nodes):
            return make_row(*arguments, **options)

    with mock.patch.multiple(packing, Sample=sample, Row=row):
        yield


@contextmanager
def _unshared_prompts_in_generation() -> Iterator[None]:
    def unmerged(prompts: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        return list(prompts), torch.arange(len(prompts))

    def one_prompt_per_pack(decoder: Any) -> Iterator[list[int]]:
        for index in range(len(decoder.prompts)):
            yield [index]

    with (
        mock.patch.object(decoding, "distinct_prompts", unmerged),
        mock.patch.object(decoding.SharedPromptDecoder, "_packs", one_prompt_per_pack),
    ):
        yield


def _finished_rows_kept() -> Any:
    complete = rollout.BuiltinEngine.complete

    def to_the_longest(engine: Any, requests: Any, sampling: Any) -> Any:
        longest = max(request.max_tokens for request in requests)
        lengthened = [request._replace(max_tokens=longest) for request in requests]
        responses = []
        for request, full in zip(requests, complete(engine, lengthened, sampling), strict=True):
            end = request.max_tokens
            responses.append(rollout.Response(full.ids[:end], full.log_probs[:end], True))
        return responses

    return mock.patch.object(rollout.BuiltinEngine, "complete", to_the_longest)


def _full_logits() -> Any:
    def statistics(model: Any, hidden: Tensor, ids: Tensor, options: head.HeadOptions) -> Any:
        return head.token_statistics(head.head_logits(model, hidden), ids, options)

    return mock.patch.object(forward, "chunked_statistics", statistics)


def _forced_old_policy_pass() -> Any:
    make_plan = config.make_plan

    def with_the_pass(*arguments: Any) -> config.Plan:
        return replace(make_plan(*arguments), old_policy_pass="it is forced")

    return mock.patch.object(config, "make_plan", with_the_pass)


def _no_onednn() -> Any:
    return mock.patch.multiple(cpu, onednn_is_faster=lambda: False, can_reorder=lambda _: False)


def _full_recomputation() -> Any:
    return mock.patch.object(memory, "HOST_SHARE", 0)


@contextmanager
def _padded_pass() -> Iterator[None]:
    """Run the usual way: a padded row for each sample, with the model's attention and logits."""

    def padded_forward(module: Any, pack: packing.Pack) -> Any:
        sequences, predicts = [], []
        for prompt, response in zip(pack.prompts, pack.responses, strict=True):
            sequences.append(torch.cat([prompt, response]))
            predicts.append(torch.zeros(len(prompt) + len(response), dtype=torch.bool))
            predicts[-1][len(prompt) - 1 : -1] = True
        ids = pad_sequence(sequences, batch_first=True).to(pack.input_ids.device)
        module.model.set_attn_implementation("sdpa")
        output = module.model(input_ids=ids, use_cache=False)[0]
        return output[pad_sequence(predicts, batch_first=True)]

    def policy_forward(module: Any, pack: packing.Pack, names: Any) -> Any:
        logits = padded_forward(module, pack).float()
        outputs = head.token_statistics(logits, pack.targets, module.head_options)
        return {name: outputs[name] for name in names}

    with (
        mock.patch.object(forward.TokenModel, "hidden", padded_forward),
        mock.patch.object(forward.PolicyModel, "forward", policy_forward),
        _unshared_prompts_in_training(),
    ):
        yield


SWITCHES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "": nullcontext,
    "a prompt computed once in training": _unshared_prompts_in_training,
    "a prompt computed once in generation": _unshared_prompts_in_generation,
    "the chunked head": _full_logits,
    "leaving out the old-policy pass": _forced_old_policy_pass,
    "products through oneDNN": _no_onednn,
    "recomputing no more than needed": _full_recomputation,
    "dropping finished rows": _finished_rows_kept,
    "the packed pass": _padded_pass,
}
