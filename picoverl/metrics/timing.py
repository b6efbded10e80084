"""Lets a stage time itself, as `@timed("gen")` or `with timed("gen")`, without holding a log."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Timer = Callable[[str], AbstractContextManager[object]]

_timers: list[Timer] = [nullcontext]  # outside a run, nothing is timed


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """Adds to the metric `timing_s/<phase>`, and names the phase in traces and errors."""
    with _timers[-1](phase):
        yield


@contextmanager
def timing_with(timer: Timer) -> Iterator[None]:
    _timers.append(timer)
    try:
        yield
    finally:
        _timers.pop()
