"""Reads the thresholds of `algorithm.rollout_correction`, which verl writes as text."""

import math
from typing import Protocol

from picoverl.errors import ConfigError


class RejectionSettings(Protocol):
    @property
    def rollout_rs(self) -> str | None: ...
    @property
    def rollout_rs_threshold(self) -> float | str | None: ...


def parse_bounds(threshold: float | str | None, setting: str) -> tuple[float | None, float]:
    """(None, high) for a number, and (low, high) for "low_high"."""
    try:
        *low, high = map(float, str(threshold).split("_", 1))
        if high > 0 and all(0 <= each <= high for each in low):
            return (low[0] if low else None), high
    except ValueError:
        pass
    raise ConfigError(
        f"algorithm.rollout_correction.{setting} is {threshold!r}. "
        "Write a positive number, or low_high as in 0.5_2.0."
    )


def rejection_rules(cfg: RejectionSettings) -> list[tuple[str, str, float, float]]:
    """(scope, divergence, lowest, highest) for each rule."""
    names = [name.strip() for name in cfg.rollout_rs.split(",")] if cfg.rollout_rs else []
    thresholds = str(cfg.rollout_rs_threshold).split(",")
    thresholds *= len(names) if len(thresholds) == 1 else 1
    if names and len(thresholds) != len(names):
        raise ConfigError(
            "algorithm.rollout_correction.rollout_rs_threshold needs one entry for each rule, "
            "or one for all."
        )
    known = [f"{scope}_k{k}" for scope in ("token", "seq_sum", "seq_mean") for k in (1, 2, 3)]
    known += ["seq_max_k2", "seq_max_k3"]
    rules = []
    for name, threshold in zip(names, thresholds, strict=False):
        if name not in known:
            raise ConfigError(
                f"algorithm.rollout_correction.rollout_rs: no rule {name}. Use {', '.join(known)}."
            )
        scope, _, divergence = name.rpartition("_")
        low, high = parse_bounds(threshold, "rollout_rs_threshold")
        if divergence == "k1":  # its bounds are on the ratio
            low = 1 / high if low is None else low
            rules.append((scope, divergence, math.log(max(low, 1e-300)), math.log(high)))
        elif low is None:
            rules.append((scope, divergence, -math.inf, high))
        else:
            raise ConfigError(
                f"algorithm.rollout_correction.rollout_rs_threshold: {name} takes one number."
            )
    return rules
