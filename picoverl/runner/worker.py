"""A worker process: it makes the calls that it is sent, one after another."""

import asyncio
import functools
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from picoverl.runner import rate_limits

Function = Callable[[Any], Any]
# During a call, this holds a function that sends a value to the pool's `on_report` at once.
reporter: ContextVar[Callable[[Any], None]] = ContextVar("reporter")


class Report(NamedTuple):
    """A message from a call that is still running."""

    value: Any


class Failure(NamedTuple):
    """An exception as text, because not every exception can be pickled."""

    kind: str
    message: str
    traceback: str
    bases: tuple[str, ...]  # the names of its class and of those that it inherits from
    retry_after: float | None  # see `rate_limits.seconds_to_wait`

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        bases = tuple(base.__name__ for base in type(error).__mro__)
        trace = "".join(traceback.format_exception(error))
        return cls(bases[0], str(error), trace, bases, rate_limits.seconds_to_wait(error))


class Caller:
    """Calls a plain or an async function."""

    def __init__(self, function: Function) -> None:
        self.function = function

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Return one event loop for all calls, since they may share open HTTP sessions."""
        return asyncio.new_event_loop()

    def call(self, pickled_argument: bytes, report: Callable[[Any], None]) -> Any:
        """Return the function's result, or a `Failure`."""
        reporter.set(report)
        try:
            result = self.function(pickle.loads(pickled_argument))
            if inspect.isawaitable(result):
                return self.loop.run_until_complete(result)
            return result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return Failure.of(error)


def seconds_queued(pid: int) -> float:
    """Return how long a process has waited for a core. It is 0 on systems other than Linux."""
    with suppress(OSError):
        nanoseconds = Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]
        return int(nanoseconds) / 1e9
    return 0.0


def work(pipe: Connection, function: Function | bytes) -> None:
    """Reply once when ready, and then once for each call, until the pool closes the pipe."""
    pid = os.getpid()

    def reply(result: Any) -> None:
        if os.getpid() != pid:  # a call has forked, and this is its child
            os._exit(0)
        with suppress(OSError):
            sys.stdout.flush()
        pipe.send((result, seconds_queued(pid)))

    with suppress(EOFError, ConnectionError):
        try:
            # Unpickling the function imports the user's file.
            caller = Caller(pickle.loads(function) if isinstance(function, bytes) else function)
        except Exception as error:
            reply(Failure.of(error))
            return
        reply(None)
        while True:
            for argument in pipe.recv():
                reply(caller.call(argument, lambda value: reply(Report(value))))
