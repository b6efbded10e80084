"""Calls a function in threads, under a time limit.

A thread cannot be killed. So a call that times out is left behind, and is stopped as soon as it
runs Python code again. All async calls share one event loop, and can share sessions and locks.
"""

import asyncio
import ctypes
import inspect
import operator
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from picoverl.runner.calls import Outcome, Runner

MAX_THREADS = 256


class Executor:
    """A pool of up to `size` threads, started on demand.

    They are daemons. Those of `concurrent.futures` are not, so one stuck call would keep the
    process from exiting.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.threads: list[threading.Thread] = []
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.unfinished: set[Future[Any]] = set()
        self.lock = threading.Lock()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self.lock:
            self.unfinished.add(future)
            if len(self.threads) < min(len(self.unfinished), self.size):
                thread = threading.Thread(target=self._serve, daemon=True)
                thread.start()
                self.threads.append(thread)
            self.jobs.put((future, function, arguments))
        return future

    def _serve(self) -> None:
        for future, function, arguments in iter(self.jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    result = function(*arguments)
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
            with self.lock:
                self.unfinished.discard(future)

    def close(self) -> None:
        """Cancel the calls that have not started. Each thread exits when its own call returns."""
        with self.lock:
            unfinished = list(self.unfinished)
        for future in unfinished:
            future.cancel()
        for _ in self.threads:
            self.jobs.put(None)


class _RunningCall(NamedTuple):
    position: int  # among the arguments
    thread: Executor  # of size 1
    deadline: float


class Threads(Runner):
    """A runner with up to MAX_THREADS calls at once. By default, each argument is itself called.

    A call without a key gets a new thread. The keys of one `run` must all differ.
    """

    def __init__(self, function: Callable[[Any], Any] = operator.call) -> None:
        self.function = function
        self.threads: dict[Hashable, Executor] = {}

    def outcomes(
        self, arguments: Sequence[Any], timeout: float, keys: Sequence[Hashable] | None = None
    ) -> Iterator[tuple[int, Outcome]]:
        waiting = deque(range(len(arguments)))
        running: dict[Future[Outcome], _RunningCall] = {}  # oldest first
        finished: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()
        loop = _shared_loop().loop
        has_timeouts = False
        while waiting or running:
            while waiting and len(running) < MAX_THREADS:
                index = waiting.popleft()
                thread = Executor(1)
                if keys is not None:
                    thread = self.threads.setdefault(keys[index], thread)
                future = thread.submit(self._call, arguments[index], timeout, loop)
                running[future] = _RunningCall(index, thread, time.monotonic() + timeout)
                future.add_done_callback(finished.put)

            future = _next_to_finish(running, finished)
            call = running.pop(future)
            outcome = Outcome.of_timeout(timeout)
            if not future.done():
                _stop(call.thread.threads[0])
                if keys is not None:  # the key's next call gets a new thread
                    self.release(keys[call.position])
            elif time.monotonic() <= call.deadline:
                outcome = future.result()
            if keys is None:
                call.thread.close()
            has_timeouts |= outcome.timed_out
            yield call.position, outcome
        if has_timeouts:
            _replace_loop_if_blocked()

    def _call(self, argument: Any, timeout: float, loop: asyncio.AbstractEventLoop) -> Outcome:
        try:
            value = self.function(argument)
            if not inspect.isawaitable(value):
                return Outcome(value)
            future = asyncio.run_coroutine_threadsafe(_await(value, timeout), loop)
            return future.result(min(timeout, threading.TIMEOUT_MAX))
        except BaseException as error:
            return Outcome(error=error)

    def keys(self) -> list[Any]:
        return list(self.threads)

    def release(self, key: Hashable) -> None:
        thread = self.threads.pop(key, None)
        if thread:
            thread.close()

    def close(self) -> None:
        for key in self.keys():
            self.release(key)


def _next_to_finish(
    running: dict[Future[Outcome], _RunningCall], finished: queue.SimpleQueue[Future[Outcome]]
) -> Future[Outcome]:
    """Wait for a running call to finish, and return it. At the oldest's deadline, return that."""
    oldest = next(iter(running))
    while True:
        seconds = running[oldest].deadline - time.monotonic()
        try:
            future = finished.get(timeout=min(max(0.0, seconds), threading.TIMEOUT_MAX))
        except queue.Empty:
            return oldest
        if future in running:  # or else it timed out earlier
            return future


async def _await(value: Awaitable[Any], timeout: float) -> Outcome:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            return Outcome(await value)
    except (Exception, SystemExit) as error:
        if limit.expired():
            return Outcome.of_timeout(timeout)
        return Outcome(error=error)


def _stop(thread: threading.Thread) -> None:
    """Raise SystemExit in a thread, when it next runs Python code."""
    if thread.is_alive() and thread.ident:
        raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in_thread(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


# The shared event loop


class _LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()


_loop_thread: _LoopThread | None = None
_loop_lock = threading.Lock()
_plain_call_lock = threading.Lock()


def _shared_loop() -> _LoopThread:
    global _loop_thread
    with _loop_lock:
        if _loop_thread is None:
            _loop_thread = _LoopThread()
        return _loop_thread


def _replace_loop_if_blocked() -> None:
    """Abandon the event loop if an async function holds it up by never yielding."""
    global _loop_thread
    shared = _shared_loop()
    has_answered = threading.Event()
    shared.loop.call_soon_threadsafe(has_answered.set)
    if has_answered.wait(1):
        return
    _stop(shared.thread)
    with _loop_lock:
        if _loop_thread is shared:  # or else another thread has replaced it already
            _loop_thread = None


def run_on_loop_thread(function: Callable[[], Any], timeout: float) -> Outcome:
    """Call a plain or async function on the event loop's thread.

    An object with async methods is made and closed there, since its connections may be tied to the
    thread that opened them.
    """
    if inspect.iscoroutinefunction(function):
        return Threads().run([function], timeout)[0]

    async def outside_the_loop() -> Any:
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)  # so that the function may call asyncio.run
        try:
            return function()
        finally:
            asyncio._set_running_loop(loop)

    # Plain calls block the loop. They queue here, so that the wait is not counted as their time.
    with _plain_call_lock:
        return Threads().run([outside_the_loop], timeout)[0]
