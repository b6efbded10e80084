"""Refuses, before any weights load, the rows that could only fail when they are scored."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from picoverl.errors import ConfigError
from picoverl.scoring.answers import as_number

Rule = Callable[[str, Any, bool], float | None]


def require_rule(rule: Rule | None, origin: str, source: str, key: str) -> None:
    """`key` names the column that `source` is from."""
    if rule is None:
        problem = "is missing" if source == "default" else f"is {source!r}, which has no scorer"
        raise ConfigError(
            f"{origin}: column {key} {problem}. Use gsm8k or math, there or in "
            "data.default_source; or set reward.custom_reward_function.path, or for programs "
            "reward.sandbox_fusion.url."
        )


def require_libraries(rule: Rule, origin: str, source: str) -> None:
    try:
        rule("1", "1", False)
    except ImportError as error:
        raise ConfigError(
            f"{origin}: the scorer for {source} needs {error.name}. Run `pip install math-verify`."
        ) from None


def fitting(rule: Rule | None, for_numbers: Collection[Rule]) -> Callable[[Any], object]:
    """A check that raises ValueError for an answer that the rule cannot compare."""

    def check(truth: Any) -> None:
        if rule and isinstance(truth, list | dict):
            raise ValueError("it is no single value")
        if rule in for_numbers and as_number(truth) is None:
            raise ValueError("it is no number")

    return check


def answered_sources(
    rows: Iterable[tuple[Any, ...]],
    check_for: Callable[[str, str], Callable[[Any], object]],
    key: str,
    is_required: bool,
) -> set[str]:
    """`rows` are origins, sources and answers. `check_for(origin, source)` checks its answers.

    A scorer may need no answers. But one that other rows of the source have is not missing on
    purpose.
    """
    checks, answered, unanswered = {}, set(), dict[str, str]()
    for origin, source, truth in rows:
        if source not in checks:
            checks[source] = check_for(origin, source)
        if truth is None or truth == "" or truth != truth:
            unanswered.setdefault(source, origin)
            continue
        answered.add(source)
        try:
            checks[source](truth)
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"{origin}: column {key} holds {repr(truth)[:200]}, which the scorer for {source} "
                f"cannot compare: {error}. Fix it."
            ) from None
    for source, origin in unanswered.items():
        if is_required or source in answered:
            raise ConfigError(
                f"{origin}: column {key} is missing or null. Fill it, or set data.answer_key."
            )
    return answered
