"""A `data.Batch` for people to read: its metrics, and its samples as text."""

import math
from typing import Any

import torch
from torch import Tensor

from picoverl.metrics import validation
from picoverl.metrics.validation import Record
from picoverl.prompts import tokens
from picoverl.prompts.responses import Reader
from picoverl.protocols import Batch


def metrics(batch: Batch) -> dict[str, Tensor]:
    """Of a batch that has its advantages, under verl's names."""
    series = _series(batch)
    found = {f"reward/{name}/mean": x.nanmean() for name, x in batch.score_parts.items()}
    found["reward/timeouts"] = batch.score_parts.get("timed_out", torch.zeros(1)).nansum()
    found["perf/total_num_tokens"] = series["prompt_length"].sum() + batch.lengths.sum()
    found["response_length/clip_ratio"] = batch.truncated.float().mean()
    found["critic/score/equal_groups"] = _equal_groups(batch)
    for name, counts in batch.turn_totals.items():
        if name not in ("reward", "num_turns"):
            found[f"multi_turn/{name}"] = counts.sum()
    if len(series.get("critic/values", ())) > 1:
        returns, values = series["critic/returns"], series["critic/values"]
        found["critic/vf_explained_var"] = 1 - (returns - values).var() / (returns.var() + 1e-5)
    for name, x in series.items():
        if len(x):  # rejection may leave no token
            found |= {f"{name}/mean": x.mean(), f"{name}/max": x.max(), f"{name}/min": x.min()}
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
    """A number for each sample, or for each token."""
    series = {
        "critic/score": batch.scores,
        "critic/rewards": batch.rewards.sum(-1),
        "response_length": batch.lengths.float(),
        "prompt_length": torch.tensor([float(len(prompt.ids)) for prompt in batch.prompts]),
    }
    if batch.turn_totals:
        series["num_turns"] = batch.turn_totals["num_turns"]
    for name in ("advantages", "returns", "values"):
        if (x := getattr(batch, name)) is not None:
            series[f"critic/{name}"] = x[batch.mask]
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
    return sample(batch, row, tokenizer, step, reader) | {
        "group": int(batch.group[row]),
        "finish_reason": "length" if batch.truncated[row] else "stop",
        "prompt_ids": batch.prompts[row].ids.tolist(),
        **{name: x[: batch.lengths[row]].tolist() for name, x in per_token.items()},
    }
