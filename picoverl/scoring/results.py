"""What a scorer returns for one sample, checked; and the sum of several scorers' results."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Parts = dict[str, float]  # "score", and whatever else the scorer reports


class BadResult(ValueError):
    """It ends the run. Another try would only hide the mistake."""


@dataclass
class Result:
    parts: Parts  # without "score" if its scorer has left the sample out
    info: dict[str, Any] = field(default_factory=dict)  # text and lists, for the sample's line
    token_rewards: list[float] | None = None


def _is_number(value: Any) -> bool:
    is_scalar = not isinstance(value, str) and not getattr(value, "ndim", 0)
    return hasattr(value, "__float__") and is_scalar


def as_parts(result: Any) -> Parts:
    """A scorer's result, checked. Keys whose values are not numbers are left out."""
    entries = result if isinstance(result, Mapping) else {"score": result, "acc": result}
    parts = {str(key): float(value) for key, value in entries.items() if _is_number(value)}
    if not math.isfinite(parts.get("score", math.nan)):
        raise BadResult(
            f"The scorer returned {result!r}. Return a finite number, or a dict with a 'score'."
        )
    return parts


def as_result(value: Any, tokens: int) -> Result:
    """For a response of so many tokens."""
    others = dict(value) if isinstance(value, Mapping) else {}
    rewards = others.pop("token_rewards", None)
    if rewards is not None:
        rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
        fits = isinstance(rewards, list | tuple) and len(rewards) == tokens
        if not (fits and all(_is_number(x) and math.isfinite(x) for x in rewards)):
            raise BadResult(
                f"The scorer's token_rewards must be {tokens} finite numbers, one for each of "
                f"response_ids, and not {repr(rewards)[:200]}."
            )
        rewards = list(map(float, rewards))
    info = {str(key): x for key, x in others.items() if x is not None and not _is_number(x)}
    return Result(as_parts(value), as_json(info), rewards)


def as_json(info: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    text = json.dumps(info, default=plain, skipkeys=True)
    return dict(json.loads(text, parse_constant=lambda _: None))  # JSON has no NaN


def weighted_sum(results: Mapping[str, Result], weights: Sequence[float]) -> Result:
    """Of one sample's results, by their scorers' names."""
    total = Result({})
    for (name, result), weight in zip(results.items(), weights, strict=True):
        parts = dict(result.parts)
        if (score := parts.pop("score", None)) is not None:
            parts |= {name: score, "score": total.parts.get("score", 0.0) + weight * score}
        total.parts |= parts
        total.info |= result.info
        if result.token_rewards is not None:
            so_far = total.token_rewards or [0.0] * len(result.token_rewards)
            pairs = zip(so_far, result.token_rewards, strict=True)
            total.token_rewards = [old + weight * new for old, new in pairs]
    return total
