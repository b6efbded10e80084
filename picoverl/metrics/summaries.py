"""Summarise a `data.Batch`: as metrics, and as one readable record for each sample."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from picoverl import distributed
from picoverl.prompts import media_columns, tokens

if TYPE_CHECKING:
    from data import Batch, Prompt
    from picoverl.prompts.responses import Reader

Record = dict[str, Any]  # one sample, as `sample` returns it
OUTCOMES = ("right", "timed_out", "failed", "cut_off", "unparsable", "wrong")
# By the value in `Batch.failure`.
FAILURE_OUTCOMES = {"timeout": "timed_out", "error": "failed", "skipped": "failed"}
ROW_LABELS = ("index", "idx", "id", "uid", "split")  # these keys of extra_info only name a row
# The per-token fields of a batch that have another name in a rollout line.
LINE_NAMES = {"mask": "response_mask", "sequences": "sequence_numbers"}


# Metrics


def metrics(batch: Batch) -> dict[str, Tensor]:
    """Return the metrics of a batch that has its advantages, under verl's names."""
    found = _score_metrics(batch)

    prompts = batch.sequence_prompts or [[prompt.ids] for prompt in batch.prompts]
    prompt_tokens = sum(len(ids) for of_sample in prompts for ids in of_sample)
    found["perf/total_num_tokens"] = prompt_tokens + batch.lengths.sum()
    found["response_length/clip_ratio"] = batch.truncated.float().mean()
    if batch.is_from_agent:
        found |= _agent_metrics(batch)

    per_sample = {"response_length": batch.lengths.float()}
    if first_lengths := [float(len(of_sample[0])) for of_sample in prompts if of_sample]:
        per_sample["prompt_length"] = torch.tensor(first_lengths)
    has_score = ~batch.scores.isnan()
    if has_score.any():
        per_sample["critic/score"] = batch.scores[has_score]
        per_sample["critic/rewards"] = batch.rewards.sum(-1)[has_score]
    if "num_turns" in batch.turn_totals:
        per_sample["num_turns"] = batch.turn_totals["num_turns"]
    for name, values in per_sample.items():
        found[f"{name}/mean"] = values.mean()
        found[f"{name}/max"] = values.max()
        found[f"{name}/min"] = values.min()
    return found | _token_metrics(batch)


def counts(batch: Batch) -> dict[str, float]:
    """Return the metrics that add up over all the batches that a step draws, trained on or not."""
    failures = _failures(batch, in_agent=False)
    found: dict[str, float] = {
        "reward/timeouts": failures.count("timeout"),
        "reward/errors": failures.count("error"),
        "reward/skipped": failures.count("skipped"),
    }
    prefix = "multi_turn"
    if batch.is_from_agent:
        prefix = "agent"
        failures = _failures(batch, in_agent=True)
        found["agent/timeouts"] = failures.count("timeout")
        found["agent/errors"] = failures.count("error")
    for name, values in batch.turn_totals.items():
        if name not in ("reward", "num_turns", "has_score"):
            found[f"{prefix}/{name}"] = float(values.sum())
    return found


def _failures(batch: Batch, in_agent: bool) -> list[str]:
    """Return `Batch.failure` of the samples whose agent has failed, or else of all the others."""
    found = []
    for row, failure in enumerate(batch.failure or []):
        if (_info(batch, row).get("failed_in") == "agent") == in_agent:
            found.append(failure)
    return found


def _info(batch: Batch, row: int) -> dict[str, Any]:
    return batch.info[row] if batch.info else {}


def _agent_metrics(batch: Batch) -> dict[str, Tensor]:
    """Return an episode's mean number of answered calls and of sequences, which set its cost."""
    assert batch.sequence_prompts is not None
    calls = [_turn_count(batch, row) for row in range(len(batch))]
    sequences = list(map(len, batch.sequence_prompts))
    return {
        "agent/calls/mean": torch.tensor(calls, dtype=torch.float64).mean(),
        "agent/sequences/mean": torch.tensor(sequences, dtype=torch.float64).mean(),
    }


def _turn_count(batch: Batch, row: int) -> int:
    assert batch.turns is not None
    turns = batch.turns[row, : batch.lengths[row]]
    return int(turns.max()) + 1 if len(turns) else 0


def _score_metrics(batch: Batch) -> dict[str, Tensor]:
    """Return the means of the scores and their parts. A sample without one is left out."""
    timeouts = _failures(batch, in_agent=False).count("timeout")
    # This and a record's `timed_out` part are names that users' scripts and plots read.
    found = {"reward/timed_out/mean": torch.tensor(timeouts / len(batch), dtype=torch.float64)}
    for name, values in batch.score_parts.items():
        found[f"reward/{name}/mean"] = values.nanmean()

    rows_by_source: dict[str, list[int]] = {}
    for row, prompt in enumerate(batch.prompts):
        rows_by_source.setdefault(prompt.data_source, []).append(row)
    for source, rows in rows_by_source.items():
        found[f"critic/score/by_source/{source}"] = batch.scores[rows].nanmean()
    found["critic/score/equal_groups"] = _fraction_of_equal_groups(batch)
    return found


def _fraction_of_equal_groups(batch: Batch) -> Tensor:
    """Return the fraction of groups in which every scored sample has the same total reward."""
    rewards = batch.scores
    if batch.token_rewards is not None:
        rewards = rewards + batch.token_rewards.sum(-1)
    group = batch.group
    if len(group.unique()) == len(batch):  # with one sample per prompt, compare the whole batch
        group = torch.zeros_like(group)
    has_score = ~rewards.isnan()
    rewards = rewards[has_score]
    labels, group = group[has_score].unique(return_inverse=True)
    per_group = rewards.new_zeros(len(labels))
    lowest = per_group.scatter_reduce(0, group, rewards, "amin", include_self=False)
    highest = per_group.scatter_reduce(0, group, rewards, "amax", include_self=False)
    return (lowest == highest).float().mean()


def _token_metrics(batch: Batch) -> dict[str, Tensor]:
    """Return statistics over the unmasked tokens.

    They are computed on a chunk of rows at a time, so that a large batch is never copied whole.
    """
    count = int(batch.mask.count_nonzero())
    if count == 0:  # rejection sampling may mask every token
        return {}

    def reduce(values_of: Callable[[slice], Tensor], operation: Any, neutral: float) -> Tensor:
        results = []
        for rows in distributed.row_chunks(batch.mask):
            results.append(float(operation(values_of(rows).where(batch.mask[rows], neutral))))
        return operation(torch.tensor(results, dtype=torch.float64))

    def variance(values_of: Callable[[slice], Tensor]) -> Tensor:
        mean = float(reduce(values_of, torch.sum, 0.0)) / count
        return reduce(lambda rows: (values_of(rows) - mean).square(), torch.sum, 0.0) / (count - 1)

    found = {}
    per_token = {"advantages": batch.advantages, "returns": batch.returns, "values": batch.values}
    for name, values in per_token.items():
        if values is not None:
            found[f"critic/{name}/mean"] = reduce(values.__getitem__, torch.sum, 0.0) / count
            found[f"critic/{name}/max"] = reduce(values.__getitem__, torch.amax, -math.inf)
            found[f"critic/{name}/min"] = reduce(values.__getitem__, torch.amin, math.inf)
    if batch.values is not None and count > 1:
        unexplained = variance(lambda rows: batch.returns[rows] - batch.values[rows])
        total = variance(lambda rows: batch.returns[rows])
        found["critic/vf_explained_var"] = 1 - unexplained / (total + 1e-5)
    return found


# Records of samples. docs/metrics.md lists their fields.


def samples(batch: Batch, reader: Reader, step: int) -> list[Record]:
    return [sample(batch, row, reader, step) for row in range(len(batch))]


def sample(batch: Batch, row: int, reader: Reader, step: int) -> Record:
    """Return one sample's text and scores. Its "output" is the text that the scorer saw."""
    prompt = batch.prompts[row]
    score = float(batch.scores[row])
    failure = batch.failure[row] if batch.failure else ""
    has_environment = bool(batch.turn_totals) and "environment" in batch.score_parts
    parts = {}
    if "timed_out" not in batch.score_parts:  # a scorer's own key comes first
        parts["timed_out"] = float(failure == "timeout")
    for name, values in batch.score_parts.items():
        if name != "score" and math.isfinite(values[row]):
            parts[name] = float(values[row])

    record = {
        "input": tokens.decode([_first_prompt(batch, row)], reader.tokenizer)[0],
        "output": reader.texts(batch, [row])[0],
        "gts": prompt.ground_truth,
        "score": None if math.isnan(score) else score,
        "step": step,
        "data_source": prompt.data_source,
        "problem": problem_id(prompt, has_environment or batch.is_from_agent),
        "outcome": outcome(score, parts, bool(batch.truncated[row]), failure),
        "parts": parts,
        "info": _info(batch, row),
        "origin": prompt.origin,
        "extra_info": prompt.extra_info,
    }
    if batch.messages:
        record["messages"] = batch.conversation(row)
    if batch.messages and batch.turns is not None:
        record["reward_by_turn"] = _reward_by_turn(batch, row)
    if batch.is_from_agent:
        record["transcript"] = _transcript(batch, row, reader)
    if media_columns.has_media(prompt.ids):
        record["media"] = media_columns.files_in(prompt.ids)
    return record


def _reward_by_turn(batch: Batch, row: int) -> list[float]:
    assert batch.turns is not None
    turns = batch.turns[row, : batch.lengths[row]]
    rewards = torch.zeros(_turn_count(batch, row))
    if batch.turn_rewards is not None:
        is_sampled = turns >= 0
        per_token = batch.turn_rewards[row, : len(turns)].float()
        rewards.index_add_(0, turns[is_sampled], per_token[is_sampled])
    return rewards.tolist()


def _transcript(batch: Batch, row: int, reader: Reader) -> list[dict[str, Any]]:
    """Return an episode's text in order: each turn, and with turn -1 what was new before it."""
    assert batch.sequences is not None and batch.turns is not None and batch.sequence_prompts
    ids = batch.response(row)
    labels = zip(batch.sequences[row].tolist(), batch.turns[row, : len(ids)].tolist(), strict=False)
    unread_prompts = dict(enumerate(batch.sequence_prompts[row]))
    pieces, start = [], 0
    for (sequence, turn), run in itertools.groupby(labels):
        if sequence in unread_prompts:
            pieces.append((sequence, -1, unread_prompts.pop(sequence)))
        end = start + len(list(run))
        pieces.append((sequence, turn, ids[start:end]))
        start = end

    texts = tokens.decode([piece[2] for piece in pieces], reader.tokenizer, keep_special=True)
    transcript = []
    for (sequence, turn, _), text in zip(pieces, texts, strict=True):
        transcript.append({"sequence": sequence, "turn": turn, "text": text})
    return transcript


def _first_prompt(batch: Batch, row: int) -> Tensor:
    """Return the ids that a sample starts with. An episode that made no call has none."""
    if batch.sequence_prompts is None:
        return batch.prompts[row].ids
    prompts = batch.sequence_prompts[row]
    return prompts[0] if prompts else torch.zeros(0, dtype=torch.int64)


def rollout(batch: Batch, row: int, reader: Reader, step: int) -> Record:
    """Return a line of a rollout file: the sample's record, and its values for each token."""
    record = sample(batch, row, reader, step)
    record["group"] = int(batch.group[row])
    record["finish_reason"] = _finish_reason(batch, row)
    record["prompt_ids"] = media_columns.with_placeholders(_first_prompt(batch, row)).tolist()

    per_token = _token_fields(batch, row)
    if batch.sequences is not None:
        record["sequences"] = []
        for prompt_ids, columns in batch.sequences_of(row):
            positions = columns.tolist()
            sequence = {"prompt_ids": prompt_ids.tolist()}
            for name, values in per_token.items():
                sequence[name] = [values[position] for position in positions]
            record["sequences"].append(sequence)
    for name, values in per_token.items():
        record.setdefault(name, values)  # a fork's field does not replace a documented one
    return record


def _finish_reason(batch: Batch, row: int) -> str:
    has_failed = batch.failure and batch.failure[row]
    if has_failed and _info(batch, row).get("failed_in") != "scorer":
        return "error"
    return "length" if batch.truncated[row] else "stop"


def _token_fields(batch: Batch, row: int) -> dict[str, list[Any]]:
    """Return a row of every [B, T] field that the batch has, a fork's too, without its padding."""
    length = int(batch.lengths[row])
    found = {}
    for name, values in _named_values(vars(batch)):
        if isinstance(values, Tensor | np.ndarray) and values.shape == batch.mask.shape:
            found[LINE_NAMES.get(name, name)] = _for_json(values[row, :length])

    if batch.kept_ids is not None:
        rows = batch.kept_ids[row, :length].tolist()
        found["kept_ids"] = [[token for token in ids if token >= 0] for ids in rows]
    if batch.policy_version is not None:
        found.setdefault("policy_versions", [int(batch.policy_version[row])] * length)
    if not batch.messages:
        found.setdefault("turns", [0] * length)
    return found


def _named_values(fields: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each field's name and value. An entry of a dict is named "field/key"."""
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _named_values(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _for_json(values: Tensor | np.ndarray) -> list[Any]:
    """Return the values as a list: a mask as 0 and 1, and what is not finite as None."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "biuf":
            return values.astype(str).tolist()
        values = torch.tensor(values.copy())
    if values.dtype == torch.bool:
        return values.int().tolist()
    if values.isfinite().all():
        return values.tolist()
    return [value if math.isfinite(value) else None for value in values.tolist()]


def outcome(score: float, parts: dict[str, float], truncated: bool, failure: str) -> str:
    """Return a sample's name in `OUTCOMES`. A failure is neither right nor wrong, at any score."""
    if failure:
        return FAILURE_OUTCOMES[failure]
    if parts.get("acc", score) > 0.5:
        return "right"
    if truncated:
        return "cut_off"
    if parts.get("unparsable"):
        return "unparsable"
    return "wrong"


def problem_id(prompt: Prompt, has_environment: bool) -> str:
    """Return a hash of a problem's content, which is the same in every run and at any row.

    One prompt may stand for many problems, as in a game. So if the row has more that a scorer or an
    environment can read, a dash and a hash of that follow.
    """
    text = json.dumps([prompt.data_source, prompt.messages, prompt.ground_truth], sort_keys=True)
    if media_columns.has_media(prompt.ids):
        text += json.dumps(media_columns.files_in(prompt.ids, "digest"))

    # A game, or an answer that is not the ground truth, may come from any column, even the index.
    if has_environment or prompt.ground_truth is None or not prompt.has_text:
        variant = prompt.columns | prompt.extra_info
    else:
        variant = {key: x for key, x in prompt.extra_info.items() if key not in ROW_LABELS}
    variant = {key: x for key, x in variant.items() if x is not None}  # Parquet fills gaps so
    if not variant:
        return _hash(text)
    return f"{_hash(text)}-{_hash(json.dumps(variant, sort_keys=True, default=str))}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def evenly_spaced(count: int, total: int) -> list[int]:
    """Return up to `count` of `total` rows, evenly spaced, to show as examples."""
    count = min(count, total)
    return [index * total // count for index in range(count)]
