"""What a worker process does: it makes the calls that it is sent, one after another."""

import asyncio
import functools
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

Function = Callable[[Any], Any]


class Failure(NamedTuple):
    """An exception as text, since not every one survives the way between processes."""

    kind: str
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(type(error).__name__, str(error), "".join(traceback.format_exception(error)))


class Caller:
    """Calls a plain or async function."""

    def __init__(self, function: Function) -> None:
        self.function = function

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()  # kept for its open sessions

    def attempt(self, argument: bytes) -> Any:
        """The result, or a `Failure`."""
        try:
            result = self.function(pickle.loads(argument))
            return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            return Failure.of(error)


def seconds_queued(pid: int) -> float:
    """How long a process has waited for a core. Only Linux tells."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def work(pipe: Connection, function: Function | bytes) -> None:
    """It answers once when it is ready, and then once for each call."""
    pid = os.getpid()

    def answer(result: Any) -> None:
        if os.getpid() != pid:  # a call has forked, and this is its child
            os._exit(0)
        with suppress(OSError):
            sys.stdout.flush()
        pipe.send((result, seconds_queued(pid)))

    with suppress(EOFError, ConnectionError):  # the pool is closed
        try:
            caller = Caller(pickle.loads(function) if isinstance(function, bytes) else function)
        except Exception as error:
            return answer(Failure.of(error))
        answer(None)
        while True:
            for argument in pipe.recv():
                answer(caller.attempt(argument))
