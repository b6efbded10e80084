"""The fields of a `data.Batch`, from plain lists with an entry for each sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_WHOLE_NUMBERS = ("group", "policy_version", "policy_versions", "teacher_top_ids")
_AS_THEY_ARE = ("messages", "info", "tool_rewards")


def batch_fields(
    make_prompt: Callable[..., Any],
    prompts: Sequence[Any],
    responses: Sequence[Sequence[int] | Tensor],
    scores: Sequence[float],
    fields: dict[str, Any],
) -> dict[str, Any]:
    """A prompt is its token ids, or else a whole `Prompt`."""
    lengths = [len(response) for response in responses]
    if not lengths or 0 in lengths:
        raise ValueError("There must be responses, and each must have a token.")
    _require_count("prompts", prompts, len(lengths))
    made, group = list[Any](), list[int]()
    for row, prompt in enumerate(prompts):
        if not hasattr(prompt, "ids"):
            ids = torch.as_tensor(prompt, dtype=torch.int64)
            prompt = make_prompt(ids, [], "default", None, {}, f"sample {row}")
        is_new = not (made and torch.equal(prompt.ids, made[-1].ids))
        made.append(prompt if is_new else made[-1])
        group.append(group[-1] + is_new if group else 0)

    given = {
        "group": group,
        "mask": [torch.ones(length) for length in lengths],
        "truncated": [False] * len(lengths),
        "rollout_log_probs": [torch.zeros(length) for length in lengths],
        "score_parts": {},
        **fields,
        "scores": scores,
    }
    found = {name: _column(name, values, lengths) for name, values in given.items()}
    found["response_ids"] = pad_sequence([torch.as_tensor(x) for x in responses], batch_first=True)
    found["score_parts"].setdefault("score", found["scores"])
    if "rewards" not in found:
        found["rewards"] = found.get("token_rewards", 0.0) + torch.zeros(found["mask"].shape)
        found["rewards"][range(len(lengths)), torch.tensor(lengths) - 1] += found["scores"].float()
    found.setdefault("loss_weights", found["mask"] / found["mask"].sum().clamp(min=1))
    return found | {"prompts": made, "lengths": torch.tensor(lengths)}


def _require_count(name: str, values: Any, count: int) -> None:
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries, and should have {count}.")


def _column(name: str, values: Any, lengths: list[int]) -> Any:
    if isinstance(values, dict):
        return {key: _column(f"{name}[{key!r}]", own, lengths) for key, own in values.items()}
    _require_count(name, values, len(lengths))
    if name in _AS_THEY_ARE or isinstance(values[0], str):
        return list(values)
    dtype = torch.int64 if name in _WHOLE_NUMBERS else torch.float32
    dtype = {"mask": torch.bool, "truncated": torch.bool}.get(name, dtype)
    rows = [torch.as_tensor(x, dtype=torch.float64 if "score" in name else dtype) for x in values]
    if not any(row.dim() for row in rows):
        return torch.stack(rows)
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        _require_count(f"{name}[{index}]", torch.atleast_1d(row), length)
    return pad_sequence(rows, batch_first=True)
