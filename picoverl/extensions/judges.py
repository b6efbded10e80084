"""Many slow calls at once, within limits on how many are open and how often one starts.

They all run in one worker process, so the limits hold for the whole job and need no shared state.
"""

import asyncio
import faulthandler
import inspect
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from picoverl.scoring.functions import Call, RewardFunction
from picoverl.runner.worker import Failure


class Limits(NamedTuple):
    open_calls: int
    per_minute: float | None
    timeout: float | None  # of each call; None in the rank itself, where a debugger may be


class Judge:
    def __init__(self, function: RewardFunction, limits: Limits) -> None:
        self.function, self.limits = function, limits
        self.next_start = 0.0

    async def __call__(self, calls: Sequence[Call]) -> list[Any]:
        """For each call its result, a `Failure`, or None if it ran out of time."""
        places, turn = asyncio.Semaphore(self.limits.open_calls), asyncio.Lock()
        threads = ThreadPoolExecutor(max(1, len(calls)))  # a late call keeps its thread

        async def attempt(call: Call) -> Any:
            async with places:
                async with turn:
                    await asyncio.sleep(self.next_start - time.monotonic())
                    self.next_start = time.monotonic() + 60 / (self.limits.per_minute or 1e99)
                limit = asyncio.timeout(
                    self.limits.timeout and self.limits.timeout * len(call.lengths)
                )
                try:
                    async with limit:
                        if self.function.is_async:
                            return await self.function(call)
                        value = await asyncio.wrap_future(threads.submit(self.function, call))
                        return await value if inspect.isawaitable(value) else value
                except (Exception, SystemExit) as error:
                    return None if limit.expired() else Failure.of(error)

        watchdog = asyncio.create_task(self._die_if_blocked())
        try:
            return await asyncio.gather(*map(attempt, calls))
        finally:
            watchdog.cancel()
            await asyncio.wait([watchdog])
            threads.shutdown(wait=False)

    async def _die_if_blocked(self) -> None:
        """A call that never yields would hold up all the others, and their time limits too."""
        with open(os.devnull, "w") as nowhere:
            while self.limits.timeout:
                faulthandler.dump_traceback_later(self.limits.timeout + 1, exit=True, file=nowhere)
                try:
                    await asyncio.sleep(0.5)
                finally:
                    faulthandler.cancel_dump_traceback_later()


def call(judges: Sequence[Judge], message: tuple[int, Call | list[Call]]) -> Any:
    """What a worker does with a function's number, and one call of it or many."""
    index, work = message
    return judges[index].function(work) if isinstance(work, Call) else judges[index](work)
