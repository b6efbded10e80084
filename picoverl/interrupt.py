"""Turns a signal or a closed output into `Stop`, which all ranks raise at the same place.

torchrun kills its ranks 30 s after it passes a signal on, and a step can take far longer. But a
step changes nothing before its first optimizer step. Until then it can be dropped, and the state
after the previous step is saved. From then on, the stop is held back until the step is complete.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from picoverl import distributed
from picoverl.errors import output_is_closed
from picoverl.processes import SIGNALS


class Stop(BaseException):
    """The run was asked to stop. The argument is the signal's number."""


@dataclass
class _State:
    received: int = 0  # the latest signal's number, or 0
    is_held: bool = False  # true between `hold` and `release`
    is_interruptible: bool = False  # whether the signal handler itself may raise `Stop`


_state = _State()


def _on_signal(number: int, _frame: object) -> None:
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends the process at once
    if _state.is_held and not _state.received and distributed.rank() == 0:
        with suppress(OSError):  # print is not safe here: the signal may have interrupted one
            os.write(2, b"Stopping once this step's updates are finished and saved.\n")
    _state.received = number
    if _state.is_interruptible:
        _state.is_interruptible = False
        raise Stop(number)


@contextmanager
def handling_signals() -> Iterator[None]:
    """Catch the signals that ask a run to stop, inside this block.

    Python gives signals to the main thread. A run in another leaves them to its program.
    """
    _state.received = 0
    _state.is_held = False
    previous_handlers = {}
    is_main_thread = threading.current_thread() is threading.main_thread()
    for number in SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if is_main_thread and not is_under_nohup:
            previous_handlers[number] = signal.signal(number, _on_signal)
    try:
        yield
    finally:
        output_is_closed.clear()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def stop_this_rank() -> None:
    """Ask the run to stop, from a thread that watches it."""
    if signal.getsignal(signal.SIGTERM) is _on_signal:  # a signal also cuts generation short
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:
        _state.received = signal.SIGTERM


def check() -> None:
    """Raise `Stop` on every rank if any has had a signal. All ranks must call it together."""
    if _state.is_held:
        return
    numbers = torch.zeros(distributed.size(), dtype=torch.int64)
    if _state.received:
        numbers[distributed.rank()] = _state.received
    elif output_is_closed.is_set():
        numbers[distributed.rank()] = signal.SIGPIPE
    number = int(distributed.total(numbers).max())
    if number:
        raise Stop(number)


def check_within(group: dist.ProcessGroup) -> None:
    """Do `check` for one group, inside `interruptible`. Other ranks stop at that block's end."""
    number = torch.tensor(0 if _state.is_held else _state.received)
    dist.all_reduce(number, dist.ReduceOp.MAX, group)
    if number:
        raise Stop(int(number))


@contextmanager
def interruptible(allowed: bool = True) -> Iterator[None]:
    """Let a signal cut this block short anywhere. The block must then hold no collective."""
    check()
    with suppress(Stop):
        _state.is_interruptible = allowed and not _state.is_held
        try:
            yield
        finally:
            _state.is_interruptible = False
    check()


def hold() -> None:
    """Hold back any stop until `release`, because the weights are about to change."""
    if distributed.is_aborted():  # NCCL then returns garbage, and raises nothing
        raise distributed.OtherRankFailed
    _state.is_held = True


def is_pending() -> bool:
    """Return whether the next `check` will raise, so that this step's results no longer matter."""
    return bool(_state.received) and not _state.is_held


def is_held() -> bool:
    return _state.is_held


def release() -> None:
    _state.is_held = False
