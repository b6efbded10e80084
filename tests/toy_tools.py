"""Tools for the tests."""

import asyncio
import threading
import time
from math import sqrt  # noqa: F401  # imported, so no tool

from picoverl.tools import BrokenToolError

_threads, _tasks = threading.Barrier(6), asyncio.Barrier(6)


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


def act(how: str):
    """Act.

    Args:
        how: How.
    """
    if how == "raise":
        raise KeyError("its own mistake")
    if how == "broken":
        raise type("ServiceDown", (BrokenToolError,), {})("the service is down")
    if how.startswith("long"):
        return _long_text(int(how.split()[1]))
    if how == "exit":
        raise SystemExit(3)
    if how == "sleep":
        time.sleep(600)
    while how == "loop":
        pass
    if how == "meet":  # returns only if six calls are under way at once
        _threads.wait()
    return _later(how) if how.startswith("async") else how


async def _later(how):
    if how == "async meet":
        await _tasks.wait()
    if how == "async sleep":
        await asyncio.sleep(600)
    while how == "async loop":
        pass
    return {"did": how}


def _long_text(length):
    return ("abcdefghijklmnopqrstuvw" * (length // 23 + 1))[:length]
