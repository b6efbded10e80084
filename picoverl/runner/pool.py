"""Calls a function in worker processes, under a time limit that no loop in it can escape.

A thread cannot be stopped, and an alarm can be caught or replaced. A process can be killed. This is
no library's pool, since those leave a killed worker's children running, charge a call for its wait
for a core, and cannot keep a conversation in one worker.
"""

import pickle
import re
import signal
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from picoverl import processes, user_code
from picoverl.errors import printable
from picoverl.runner.fork_server import ForkServer
from picoverl.runner.worker import Caller, Failure, Function, seconds_queued
from picoverl.user_code import Outcome

LARGEST_SHARE = 64
SECONDS_TO_IMPORT = 600
# Large, and safe to fork once imported. Workers share them, and import all else for themselves.
SHARED_LIBRARIES = ("numpy", "torch", "pandas", "scipy", "sympy", "transformers", "math_verify")


class CallError(Exception):
    """The message is the call's traceback."""

    def __init__(self, index: int, cause: str, kind: str = "", message: str = "") -> None:
        super().__init__(printable(cause))
        self.index, self.kind, self.message = index, kind, message


class Crash(CallError):
    def __init__(self, index: int, status: int) -> None:
        how = f"exit status {status}" + (f" ({signal.strsignal(-status)})" if status < 0 else "")
        super().__init__(index, f"Its process died, with {how}.", "Crash", how)


class CannotStart(RuntimeError):
    """A worker could not import the user's file."""


@dataclass(eq=False)
class _Worker:
    pid: int
    pipe: Connection
    share: list[int] = field(default_factory=list)  # the calls that it still owes
    began: float = 0.0  # the first of those
    queued: float = 0.0  # `seconds_queued` at that time
    deadline: float = 0.0

    def begin(self, timeout: float) -> None:
        self.began = time.monotonic()
        self.deadline = self.began + timeout

    def is_late(self, timeout: float) -> bool:
        """The time that a call or its new processes have waited for a core is not its own."""
        if time.monotonic() < self.deadline:
            return False
        waits = [seconds_queued(self.pid) - self.queued]
        call_began = time.time() - (time.monotonic() - self.began)
        for child in processes.descendants(self.pid):
            with suppress(psutil.Error):
                if child.create_time() > call_began - 1:  # it is exact to a second
                    waits.append(seconds_queued(child.pid))
        self.deadline = self.began + timeout + max(waits)
        return time.monotonic() > self.deadline - 0.01 * timeout


class Pool:
    """With a size of 0, `function` is called in this process, with no time limit.

    Workers are forks of this process as it is now, so it may be a closure. But a fork has no
    threads and shares its connections. So if `function` runs `user_files`, each worker unpickles
    it in a new interpreter, and thereby imports them as a script would.
    """

    def __init__(self, function: Function, size: int, user_files: Iterable[str] = ()) -> None:
        self.size, self.caller = size, Caller(function)
        self.workers: dict[Hashable, _Worker] = {}
        self.idle: list[_Worker] = []
        self.server = ForkServer(function, _libraries_in(user_files)) if size else None
        try:
            self._provide(range(size))
        except BaseException:
            self.close()
            raise

    def outcomes(
        self, arguments: Sequence[Any], timeout: float, keys: Sequence[Hashable] | None = None
    ) -> Iterator[tuple[int, Outcome]]:
        """Each call's index and outcome, as they finish. Read it to its end, or close the pool.

        With `keys`, each key has a worker to itself until `release`, however many that takes.
        Several threads may then call this at once, each with keys of its own.
        """
        # Pickled one by one, so that a call that changes its argument cannot change another's.
        if not self.size:
            for index, argument in enumerate(arguments):
                yield index, as_outcome(index, self.caller.attempt(pickle.dumps(argument)))
            return
        queues: dict[Hashable, list[int]] = {}  # for each worker's key
        for index, key in enumerate(keys or ()):
            queues.setdefault(key, []).append(index)
        if keys is None:  # all take from one
            queues = dict.fromkeys(range(self.size), list(range(len(arguments))))
        busy: dict[Hashable, _Worker] = {}
        while busy or any(queues.values()):
            free = [key for key, queue in queues.items() if queue and key not in busy]
            self._provide(free)
            for key in (key for key in free if queues[key]):
                worker = busy[key] = self.workers[key]
                worker.share = _take_share(queues[key], 1 if keys else self.size)
                with suppress(ConnectionError):  # it has died, as reading will show
                    worker.pipe.send([pickle.dumps(arguments[index]) for index in worker.share])
                worker.begin(timeout)
            patience = min(each.deadline for each in busy.values()) - time.monotonic()
            ready = set(wait([each.pipe for each in busy.values()], min(max(0.0, patience), 60)))
            for key, worker in list(busy.items()):
                if worker.pipe in ready or (worker.is_late(timeout) and not worker.pipe.poll()):
                    yield self._next_outcome(key, timeout)
                    if key not in self.workers:  # its successor makes the other calls
                        queues[key] += worker.share
                    if key not in self.workers or not worker.share:
                        del busy[key]

    def _next_outcome(self, key: Hashable, timeout: float) -> tuple[int, Outcome]:
        worker = self.workers[key]
        index = worker.share.pop(0)
        if not worker.pipe.poll():
            self._end(key)
            return index, Outcome.late(timeout)
        try:
            result, worker.queued = worker.pipe.recv()
        except (EOFError, OSError):
            return index, Outcome(error=Crash(index, self._end(key)))
        worker.begin(timeout)
        return index, as_outcome(index, result)

    def _provide(self, keys: Iterable[Hashable]) -> None:
        """A worker for each key. New ones import at the same time, and no call pays for that."""
        new = []
        for key in (key for key in keys if key not in self.workers):
            assert self.server
            try:
                self.workers[key] = self.idle.pop()
            except IndexError:
                self.workers[key] = _Worker(*self.server.start_worker())
                new.append(key)
        for key in new:
            worker = self.workers[key]
            if not worker.pipe.poll(SECONDS_TO_IMPORT):
                raise CannotStart(f"A worker's imports took over {SECONDS_TO_IMPORT} s.")
            try:
                failure, worker.queued = worker.pipe.recv()
            except (EOFError, OSError):
                raise CannotStart(
                    f"A worker's imports failed: {Crash(0, self._end(key))}"
                ) from None
            if failure:
                raise CannotStart(f"A worker's imports failed: {failure.message}")

    def release(self, key: Hashable) -> None:
        """Its worker may serve another key."""
        if key in self.workers:
            self.idle.append(self.workers.pop(key))

    def _end(self, key: Hashable) -> int:
        assert self.server
        worker = self.workers.pop(key)
        with worker.pipe:
            return self.server.end_worker(worker.pid)

    def close(self) -> None:
        if self.server:
            self.server.close()
        for worker in [*self.workers.values(), *self.idle]:
            worker.pipe.close()
        self.server, self.workers, self.idle = None, {}, []


def _take_share(waiting: list[int], workers: int) -> list[int]:
    """Many calls to a message, and fewer towards the end, so that all workers end together.

    Neighbours go to different workers, as the samples of one prompt tend to be slow together.
    """
    places = slice(0, min(len(waiting) // 4, LARGEST_SHARE * workers) + 1, workers)
    share = waiting[places]
    del waiting[places]
    return share


def _libraries_in(files: Iterable[str]) -> list[str] | None:
    if any(file in user_code.IN_MEMORY for file in files):  # only a fork has those
        return None
    sources = [Path(file).expanduser().read_bytes() for file in files]
    imported = set(re.findall(rb"^(?:import|from) (\w+)", b"\n".join(sources), re.MULTILINE))
    return [name for name in SHARED_LIBRARIES if name.encode() in imported] if sources else None


def as_outcome(index: int, result: Any) -> Outcome:
    if isinstance(result, Failure):
        return Outcome(error=CallError(index, result.traceback, result.kind, result.message))
    return Outcome(result)
