"""Runs users' functions, plain or async, at the same time and under a time limit.

They run in threads, since an environment keeps state from one turn to the next. A call that is out
of time is left behind, and is stopped as soon as it runs Python code again.
"""

import asyncio
import ctypes
import functools
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from picoverl.user_code import Outcome

MAX_THREADS = 256


def call_all(calls: Sequence[Callable[[], Any]], timeout: float) -> list[Outcome]:
    late = Outcome.late(timeout)
    outcomes = [late] * len(calls)
    finished: queue.SimpleQueue[tuple[int, Outcome]] = queue.SimpleQueue()
    waiting = list(reversed(range(len(calls))))
    running: dict[int, tuple[threading.Thread, float]] = {}  # oldest first, with their deadlines
    loop = _event_loop()[0]

    def attempt(index: int) -> None:
        try:
            value = calls[index]()
            if inspect.isawaitable(value):
                future = asyncio.run_coroutine_threadsafe(_awaited(value, timeout), loop)
                outcome = future.result(timeout) or late
            else:
                outcome = Outcome(value)
        except BaseException as error:
            outcome = Outcome(error=error)
        finished.put((index, outcome))

    while waiting or running:
        while waiting and len(running) < MAX_THREADS:
            index = waiting.pop()
            thread = threading.Thread(target=attempt, args=(index,), daemon=True)
            running[index] = (thread, time.monotonic() + timeout)
            thread.start()
        oldest, (thread, deadline) = next(iter(running.items()))
        try:
            index, outcome = finished.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            _stop(running.pop(oldest)[0])
            continue
        if index in running and time.monotonic() <= running.pop(index)[1]:
            outcomes[index] = outcome
    if any(outcome.timed_out for outcome in outcomes):
        _replace_a_blocked_loop()
    return outcomes


async def _awaited(value: Awaitable[Any], timeout: float) -> Outcome | None:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            return Outcome(await value)
    except (Exception, SystemExit) as error:
        return None if limit.expired() else Outcome(error=error)


@functools.cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One for all async calls, so that they can share sessions and locks."""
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
        _event_loop.cache_clear()


def _stop(thread: threading.Thread) -> None:
    if thread.is_alive() and thread.ident:
        raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in_thread(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
