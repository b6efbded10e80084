"""Calls until each has a result. One that raises is repeated, and one that is late is counted."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from picoverl.errors import notice
from picoverl.scoring.results import BadResult, Result
from picoverl.user_code import Outcome

FIRST_PAUSE = 1.0  # seconds; it doubles with each try
LONGEST_PAUSE = 60.0

Run = Callable[[list[Any]], Iterable[tuple[int, Outcome]]]


class Manager(Protocol):
    @property
    def name(self) -> str: ...


class RetrySettings(Protocol):
    """The `reward` section."""

    @property
    def max_retries(self) -> int: ...
    @property
    def error_score(self) -> float | None: ...
    @property
    def timeout_score(self) -> float: ...
    @property
    def reward_manager(self) -> Manager: ...


def settled(
    run: Run, calls: Sequence[Any], origins: Sequence[Sequence[str]], cfg: RetrySettings
) -> list[Result]:
    """A result for each sample. `origins` names each call's samples."""
    results: dict[int, list[Result]] = {}
    errors: dict[int, BaseException] = {}

    def fill(index: int, **parts: float) -> None:
        results[index] = [Result(dict(parts)) for _ in origins[index]]

    def complaint(index: int) -> str:
        where = "the call that starts at " * (len(origins[index]) > 1) + origins[index][0]
        return f"Scoring failed on {where}:\n{errors[index]}"

    for tries in range(cfg.max_retries + 1):
        if not (waiting := [index for index in range(len(calls)) if index not in results]):
            break
        time.sleep(min(FIRST_PAUSE * 2 ** min(tries - 1, 30), LONGEST_PAUSE) if tries else 0)
        for place, outcome in run([calls[index] for index in waiting]):
            if outcome.timed_out:
                fill(waiting[place], score=cfg.timeout_score, timed_out=1.0)
            elif outcome.error is None:
                results[waiting[place]] = outcome.value
            else:
                errors[waiting[place]] = outcome.error
                if getattr(outcome.error, "kind", None) == BadResult.__name__:
                    raise RuntimeError(complaint(waiting[place]))

    failed = [index for index in range(len(calls)) if index not in results]
    score = cfg.error_score
    if score is None and cfg.reward_manager.name == "rate_limited":
        score = 0.0  # as in verl
    for index in failed:
        if score is None:
            raise RuntimeError(
                f"{complaint(index).rstrip()}\nIt was tried {cfg.max_retries + 1} times. Raise "
                "reward.max_retries, or set reward.error_score to go on without such a score."
            )
        fill(index, score=score, errors=1.0)
    if failed:
        cause = str(errors[failed[0]]).strip().rpartition("\n")[2][:200]
        notice(f"warning: {len(failed)} calls of a scorer failed, and score {score:g}: {cause}")
    return [result for index in range(len(calls)) for result in results[index]]
