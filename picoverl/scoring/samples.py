"""From a batch to what its scorers are shown, and from their results back to its fields."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from picoverl.errors import notice
from picoverl.prompts.responses import Reader
from picoverl.protocols import Batch, Messages
from picoverl.scoring.results import Result


class Sample(NamedTuple):
    # A custom scorer's arguments
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    # For rules and reward models
    prompt: Messages
    turns: Messages
    truncated: bool
    origin: str
    answer: str = ""  # what the model said outside its reasoning


def samples_of(
    batch: Batch, rows: Sequence[int], reader: Reader, with_answers: bool = False
) -> list[Sample]:
    samples, tool_rewards = [], getattr(batch, "tool_rewards", None)
    for row, text in zip(rows, reader.texts(batch, rows), strict=True):
        prompt = batch.prompts[row]
        turns, extra_info = [{"role": "assistant", "content": text}], dict(prompt.extra_info)
        if batch.messages:
            turns = batch.messages[row]
            extra_info["messages"] = prompt.messages + turns
            extra_info["num_turns"] = int(batch.turn_totals["num_turns"][row])
        if tool_rewards:
            extra_info["tool_rewards"] = tool_rewards[row]
        arguments = (prompt.data_source, text, prompt.ground_truth, extra_info)
        answer = reader.answer(batch, row, text) if with_answers else ""
        truncated = bool(batch.truncated[row])
        samples.append(Sample(*arguments, prompt.messages, turns, truncated, prompt.origin, answer))
    return samples


def as_fields(results: Sequence[Result], batch: Batch, timeout: float) -> dict[str, Any]:
    """`score_parts`, and `info` and `token_rewards` if any result has them."""
    parts = {}
    for name in sorted({"timed_out"}.union(*(each.parts for each in results))):
        absent = 0.0 if name in ("timed_out", "errors") else math.nan
        column = [each.parts.get(name, absent) for each in results]
        parts[name] = torch.tensor(column, dtype=torch.float64)
    if late := parts["timed_out"].nonzero()[:, 0].tolist():
        notice(
            f"warning: scoring {len(late)} samples took over reward.timeout ({timeout:g} s). "
            f"They score {results[late[0]].parts['score']:g}."
        )
    fields: dict[str, Any] = {"score_parts": parts, "info": [each.info for each in results]}
    if any(each.token_rewards is not None for each in results):
        rewards = torch.zeros(batch.response_ids.shape)
        for row, each in enumerate(results):
            rewards[row, : len(each.token_rewards or ())] = torch.tensor(each.token_rewards or [])
        earlier = getattr(batch, "token_rewards", None)
        fields["token_rewards"] = rewards if earlier is None else earlier + rewards
    return fields
