"""Runs users' functions, plain or async, at the same time and under a time limit.

An environment keeps one thread for life, as a database connection may demand. A call that is out of
time is left behind, and is stopped as soon as it runs Python code again.
"""

import asyncio
import ctypes
import functools
import inspect
import itertools
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from picoverl.user_code import Outcome

MAX_THREADS = 256
_loop_lock, _turn_lock = threading.Lock(), threading.Lock()


class Call(NamedTuple):
    conversation: Hashable
    function: Callable[[], Any]
    is_tool: bool = False  # or else it goes to the conversation's environment


class Threads:
    """rollout.multi_turn.isolation=thread. `is_async` says whether the environment's step is."""

    def __init__(self, is_async: bool) -> None:
        self.is_async = is_async
        self.threads: dict[Hashable, _Thread] = {}

    def run(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        threads = [
            None if each.is_tool else self.threads.setdefault(each.conversation, _Thread())
            for each in calls
        ]
        return call_all([each.function for each in calls], timeout, threads)

    def run_plain(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        """To make and close environments. An async one's thread is that of the event loop."""
        if not self.is_async:
            return self.run(calls, timeout)
        functions = [each.function for each in calls]
        return [
            outcome
            for is_async, some in itertools.groupby(functions, inspect.iscoroutinefunction)
            for outcome in (call_all(list(some), timeout) if is_async else _in_turn(some, timeout))
        ]

    def conversations(self) -> list[Any]:
        return list(self.threads)

    def release(self, conversation: Hashable) -> None:
        if thread := self.threads.pop(conversation, None):
            thread.close()

    def close(self) -> None:
        for conversation in list(self.threads):
            self.release(conversation)


class _Thread:
    """Makes calls one after another. If it is stuck in one, a new thread takes its place."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread: threading.Thread | None = None
        self.last: Future[Outcome] = Future()

    def submit(self, function: Callable[[], Outcome]) -> Future[Outcome]:
        if not (self.thread and self.thread.is_alive() and self.last.done()):
            self.close()
            self.jobs = queue.SimpleQueue()
            self.thread = threading.Thread(target=self._serve, args=[self.jobs], daemon=True)
            self.thread.start()
        self.last = Future()
        self.jobs.put((function, self.last))
        return self.last

    @staticmethod
    def _serve(jobs: queue.SimpleQueue[Any]) -> None:
        for function, future in iter(jobs.get, None):
            future.set_result(function())

    def close(self) -> None:
        self.jobs.put(None)


def call_all(
    calls: Sequence[Callable[[], Any]], timeout: float, threads: Sequence[_Thread | None] = ()
) -> list[Outcome]:
    """A call that has none of the `threads` gets a new one."""
    outcomes = [Outcome.late(timeout)] * len(calls)
    finished: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()
    waiting = list(reversed(range(len(calls))))
    running: dict[Future[Outcome], tuple[int, _Thread, float]] = {}  # oldest first, with deadlines
    loop = _event_loop()[0]
    while waiting or running:
        while waiting and len(running) < MAX_THREADS:
            index = waiting.pop()
            own = threads[index] if threads else None
            thread = own or _Thread()
            future = thread.submit(functools.partial(_attempt, calls[index], timeout, loop))
            running[future] = (index, thread, time.monotonic() + timeout)
            future.add_done_callback(finished.put)
            if not own:
                thread.close()
        oldest, (_, thread, deadline) = next(iter(running.items()))
        try:
            future = finished.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            del running[oldest]
            _stop(thread.thread)
            continue
        if future in running:
            index, _, deadline = running.pop(future)
            outcomes[index] = future.result() if time.monotonic() <= deadline else outcomes[index]
    if any(outcome.timed_out for outcome in outcomes):
        _replace_a_blocked_loop()
    return outcomes


def _attempt(call: Callable[[], Any], timeout: float, loop: asyncio.AbstractEventLoop) -> Outcome:
    try:
        value = call()
        if not inspect.isawaitable(value):
            return Outcome(value)
        future = asyncio.run_coroutine_threadsafe(_awaited(value, timeout), loop)
        return future.result(timeout) or Outcome.late(timeout)
    except BaseException as error:
        return Outcome(error=error)


def _in_turn(calls: Iterable[Callable[[], Any]], timeout: float) -> list[Outcome]:
    """On the event loop's thread, but outside the loop, since a plain function may run its own."""

    async def on_its_thread(call: Callable[[], Any]) -> Any:
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        try:
            return call()
        finally:
            asyncio._set_running_loop(loop)

    with _turn_lock:  # so that none pays for its wait
        return [call_all([functools.partial(on_its_thread, call)], timeout)[0] for call in calls]


async def _awaited(value: Awaitable[Any], timeout: float) -> Outcome | None:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            return Outcome(await value)
    except (Exception, SystemExit) as error:
        return None if limit.expired() else Outcome(error=error)


def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for all async calls, so that they can share sessions and locks."""
    with _loop_lock:
        return _new_loop()


@functools.cache
def _new_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    return loop, thread


def _replace_a_blocked_loop() -> None:
    """An async function that never yields would hold up all later ones."""
    loop, thread = _event_loop()
    is_alive = threading.Event()
    loop.call_soon_threadsafe(is_alive.set)
    if not is_alive.wait(1):
        _stop(thread)
        with _loop_lock:
            if _new_loop()[0] is loop:  # or another thread has replaced it already
                _new_loop.cache_clear()


def _stop(thread: threading.Thread | None) -> None:
    if thread and thread.is_alive() and thread.ident:
        raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in_thread(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
