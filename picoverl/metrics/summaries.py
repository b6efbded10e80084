"""A `data.Batch` for people to read: its metrics, and its samples as text."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.extensions.media import store
from picoverl.metrics import validation
from picoverl.metrics.validation import Record
from picoverl.prompts import tokens
from picoverl.prompts.responses import Reader
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data import Batch


def metrics(batch: Batch) -> dict[str, Tensor]:
    """Of a batch that has its advantages, under verl's names."""
    series = _series(batch)
    found = {f"reward/{name}/mean": x.nanmean() for name, x in batch.score_parts.items()}
    found["reward/timeouts"] = batch.score_parts.get("timed_out", torch.zeros(1)).nansum()
    found["reward/errors"] = batch.score_parts.get("errors", torch.zeros(1)).nansum()
    sources = [prompt.data_source for prompt in batch.prompts]
    for source in dict.fromkeys(sources):
        is_of_it = torch.tensor([each == source for each in sources])
        found[f"critic/score/by_source/{source}"] = batch.scores[is_of_it].mean()
    found["perf/total_num_tokens"] = series["prompt_length"].sum() + batch.lengths.sum()
    found["response_length/clip_ratio"] = batch.truncated.float().mean()
    found["critic/score/equal_groups"] = _equal_groups(batch)
    for name, counts in batch.turn_totals.items():
        if name not in ("reward", "num_turns"):
            found[f"multi_turn/{name}"] = counts.sum()
    for name, x in series.items():
        found |= {f"{name}/mean": x.mean(), f"{name}/max": x.max(), f"{name}/min": x.min()}
    return found | _of_tokens(batch)


def _of_tokens(batch: Batch) -> dict[str, Tensor]:
    count, found = int(batch.mask.count_nonzero()), dict[str, Tensor]()
    cuts = distributed.row_chunks(batch.mask)

    def reduced(values: Callable[[slice], Tensor], how: Any, elsewhere: float = 0.0) -> Tensor:
        parts = [float(how(values(rows).where(batch.mask[rows], elsewhere))) for rows in cuts]
        return how(torch.tensor(parts, dtype=torch.float64))

    def variance(values: Callable[[slice], Tensor]) -> Tensor:
        mean = float(reduced(values, torch.sum)) / count
        return reduced(lambda rows: (values(rows) - mean).square(), torch.sum) / (count - 1)

    for name in ("advantages", "returns", "values") if count else ():  # rejection may leave none
        if (x := getattr(batch, name)) is not None:
            found[f"critic/{name}/mean"] = reduced(x.__getitem__, torch.sum) / count
            found[f"critic/{name}/max"] = reduced(x.__getitem__, torch.amax, -math.inf)
            found[f"critic/{name}/min"] = reduced(x.__getitem__, torch.amin, math.inf)
    if (values := batch.values) is not None and count > 1:
        errors = variance(lambda rows: batch.returns[rows] - values[rows])
        found["critic/vf_explained_var"] = 1 - errors / (variance(batch.returns.__getitem__) + 1e-5)
    return found


def _equal_groups(batch: Batch) -> Tensor:
    """The share of the groups whose samples all earn the same. With no groups, the batch is one."""
    token_rewards = getattr(batch, "token_rewards", None)
    earned = batch.scores if token_rewards is None else batch.scores + token_rewards.sum(-1)
    labels, group = batch.group.unique(return_inverse=True)
    group = group if len(labels) < len(batch) else torch.zeros_like(group)
    low, high = (
        earned.new_zeros(int(group.max()) + 1).scatter_reduce(
            0, group, earned, end, include_self=False
        )
        for end in ("amin", "amax")
    )
    return (low == high).float().mean()


def _series(batch: Batch) -> dict[str, Tensor]:
    """A number for each sample."""
    series = {
        "critic/score": batch.scores,
        "critic/rewards": batch.rewards.sum(-1),
        "response_length": batch.lengths.float(),
        "prompt_length": torch.tensor([float(len(prompt.ids)) for prompt in batch.prompts]),
    }
    if batch.turn_totals:
        series["num_turns"] = batch.turn_totals["num_turns"]
    return series


def sample(
    batch: Batch, row: int, tokenizer: Any, step: int, reader: Reader | None = None
) -> Record:
    """A sample as text, with how it did. With a `reader`, the output is what a scorer saw."""
    prompt, score = batch.prompts[row], float(batch.scores[row])
    parts = {name: float(x[row]) for name, x in batch.score_parts.items() if name != "score"}
    parts = {name: value for name, value in parts.items() if math.isfinite(value)}
    question, answer = tokens.decode([prompt.ids, batch.response(row)], tokenizer)
    answer = reader.texts(batch, [row])[0] if reader else answer
    return {
        "input": question,
        "output": answer,
        **({"messages": prompt.messages + batch.messages[row]} if batch.messages else {}),
        "gts": prompt.ground_truth,
        "score": score,
        "step": step,
        "data_source": prompt.data_source,
        "problem": validation.problem_id(prompt),
        "outcome": validation.outcome(score, parts, bool(batch.truncated[row])),
        "parts": parts,
        "info": info[row] if (info := getattr(batch, "info", None)) else {},
        "origin": prompt.origin,
        "extra_info": prompt.extra_info,
        **({"media": store.files_in(prompt.ids)} if store.has_media(prompt.ids) else {}),
    }


def samples(batch: Batch, reader: Reader, step: int) -> list[Record]:
    return [sample(batch, row, reader.tokenizer, step, reader) for row in range(len(batch))]


def rollout(
    batch: Batch, row: int, tokenizer: Any, step: int, reader: Reader | None = None
) -> Record:
    """A line of a rollout file: the sample, and its tokens."""
    per_token = {
        "response_ids": batch.response_ids[row],
        "response_mask": batch.mask[row].int(),
        "rollout_log_probs": batch.rollout_log_probs[row],
        "advantages": batch.advantages[row],
        **({} if batch.values is None else {"values": batch.values[row]}),
    }
    if (versions := getattr(batch, "policy_versions", None)) is not None:
        per_token["policy_versions"] = versions[row]
    elif (versions := getattr(batch, "policy_version", None)) is not None:
        per_token["policy_versions"] = versions[row].expand(batch.mask.shape[1])
    return sample(batch, row, tokenizer, step, reader) | {
        "group": int(batch.group[row]),
        "finish_reason": "length" if batch.truncated[row] else "stop",
        "prompt_ids": store.with_placeholders(batch.prompts[row].ids).tolist(),
        **{name: x[: batch.lengths[row]].tolist() for name, x in per_token.items()},
    }
