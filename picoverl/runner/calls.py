"""The interface that threads and worker processes share, and the pauses between retries."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

FIRST_PAUSE = 1.0  # seconds before the first retry
LONGEST_PAUSE = 60.0


class Outcome(NamedTuple):
    """How one call ended."""

    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False
    retry_after: float | None = None  # if the error is a rate limit: seconds, or 0 if not known

    @classmethod
    def of_timeout(cls, timeout: float) -> "Outcome":
        return cls(error=TimeoutError(f"no answer within {timeout:g} s"), timed_out=True)


class Runner(ABC):
    """Calls one function, plain or async, on many arguments at the same time.

    A call may have a key, such as its conversation. A key keeps one thread or process to itself
    until `release(key)` or `close()`, so state such as a database connection lasts from call to
    call. Several threads may use a runner at once, provided that they use different keys.
    """

    @abstractmethod
    def outcomes(
        self, arguments: Sequence[Any], timeout: float, keys: Sequence[Hashable] | None = None
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each call's index and outcome as it finishes. Read to the end, or `close`."""

    def run(
        self, arguments: Sequence[Any], timeout: float, keys: Sequence[Hashable] | None = None
    ) -> list[Outcome]:
        """Wait for all the calls, and return their outcomes in order."""
        by_index = dict(self.outcomes(arguments, timeout, keys))
        return [by_index[index] for index in range(len(arguments))]


def next_pause(paused: float) -> float:
    """Return the pause that follows others of this many seconds in all. Each doubles the last."""
    return min(FIRST_PAUSE + paused, LONGEST_PAUSE)


def attempts(max_retries: int) -> Iterator[int]:
    """Yield 0, and then the number of each retry after a pause. Break on success."""
    yield 0
    paused = 0.0
    for retry in range(1, max_retries + 1):
        pause = next_pause(paused)
        time.sleep(pause)
        paused += pause
        yield retry
