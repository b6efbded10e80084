"""Turns a signal or a closed output into `Stop`, raised on all ranks at one place.

torchrun kills its ranks 30 s after it passes a signal on, and a step can take far longer. But up
to its first optimizer step, a step has changed nothing: it is dropped, and what gets saved is the
state after the step before. From then on the stop is held back until the step is complete.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from picoverl import distributed
from picoverl.errors import output_is_closed
from picoverl.processes import SIGNALS


class Stop(BaseException):
    """Its argument is the signal's number."""


@dataclass
class _State:
    received: int = 0
    is_held: bool = False
    may_abandon: bool = False


_state = _State()


def _on_signal(number: int, _frame: object) -> None:
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends the process at once
    if _state.is_held and not _state.received and distributed.rank() == 0:
        with suppress(OSError):  # not print, which the signal may have come in the midst of
            os.write(2, b"Stopping once this step's updates are finished and saved.\n")
    _state.received = number
    if _state.may_abandon:
        _state.may_abandon = False
        raise Stop(number)


@contextmanager
def handling_signals() -> Iterator[None]:
    _state.received, _state.is_held = 0, False
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = set(SIGNALS) - ({signal.SIGHUP} if is_nohup else set())
    previous = {number: signal.signal(number, _on_signal) for number in numbers}
    try:
        yield
    finally:
        output_is_closed.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


def check() -> None:
    """Raise `Stop` on every rank if any has had a signal. All ranks must call it together."""
    if _state.is_held:
        return
    numbers = torch.zeros(distributed.size(), dtype=torch.int64)
    numbers[distributed.rank()] = _state.received or signal.SIGPIPE * output_is_closed.is_set()
    if number := int(distributed.total(numbers).max()):
        raise Stop(number)


def check_within(group: dist.ProcessGroup) -> None:
    """The same for one group, inside `interruptible`. The others hear of it at that block's end."""
    number = torch.tensor(0 if _state.is_held else _state.received)
    dist.all_reduce(number, dist.ReduceOp.MAX, group)
    if number:
        raise Stop(int(number))


@contextmanager
def interruptible(allowed: bool = True) -> Iterator[None]:
    """Around long work with no collective in it, which a signal may cut short anywhere."""
    check()
    with suppress(Stop):
        _state.may_abandon = allowed and not _state.is_held
        try:
            yield
        finally:
            _state.may_abandon = False
    check()


def hold() -> None:
    """Weights are about to change, so there is no consistent state until `release`."""
    if distributed.is_aborted():  # NCCL then returns garbage, and raises nothing
        raise distributed.OtherRankFailed
    _state.is_held = True


def is_held() -> bool:
    return _state.is_held


def release() -> None:
    _state.is_held = False
