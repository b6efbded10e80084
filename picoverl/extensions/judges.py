"""Reward functions that wait on a service, such as an LLM judge.

Their calls run concurrently, within reward.max_concurrent and reward.max_rpm. One worker process
of one rank makes all of them, so the limits hold for the whole job and need no shared state. That
worker loads this file, so it imports no torch.
"""

import asyncio
import faulthandler
import inspect
import math
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from picoverl.errors import notice
from picoverl.runner.calls import Outcome
from picoverl.runner.pool import Pool, as_outcome
from picoverl.runner.threads import Executor
from picoverl.runner.worker import Failure
from picoverl.scoring.functions import Call, RewardFunction

if TYPE_CHECKING:
    from config import RewardConfig


class Judge:
    """The rank calls `outcomes`, which has a worker call its own copy of this object."""

    def __init__(self, function: RewardFunction, cfg: "RewardConfig") -> None:
        self.function = function
        self.name = ("judge", function.name)  # the pool's name for this object
        self.max_concurrent = cfg.max_concurrent
        self.seconds_between_starts = 60 / cfg.max_rpm if cfg.max_rpm else 0.0
        self.next_start = 0.0
        # Without workers, calls run in the rank, where a debugger may hold them up.
        self.timeout = cfg.timeout if cfg.num_workers else None

    def outcomes(
        self, pool: Pool, calls: list[Call], timeout: float
    ) -> Iterator[tuple[int, Outcome]]:
        """Send all the calls to one worker, and yield each one's index and outcome."""
        (reply,) = pool.run([(self.name, calls)], math.inf, keys=[0])
        if reply.error is not None:
            notice(
                f"warning: a call of {self.function.name} blocked or ended its process. "
                "Each worker now takes one call at a time, regardless of reward.max_rpm."
            )
            yield from pool.outcomes([(self.function.name, call) for call in calls], timeout)
            return
        for index, result in enumerate(reply.value):
            if result is None:
                yield index, Outcome.of_timeout(timeout)
            else:
                yield index, as_outcome(result)

    # In the worker

    async def __call__(self, calls: list[Call]) -> list[Any]:
        """Return, for each call, its results, a `Failure`, or None if it timed out."""
        free_slots = asyncio.Semaphore(self.max_concurrent)
        start_lock = asyncio.Lock()
        threads = Executor(len(calls))  # a plain call that times out keeps its thread

        async def call_within_limits(call: Call) -> Any:
            async with free_slots:
                async with start_lock:
                    await asyncio.sleep(self.next_start - time.monotonic())
                    self.next_start = time.monotonic() + self.seconds_between_starts
                return await self._call(call, threads)

        watchdog = asyncio.create_task(self._exit_if_blocked())
        try:
            return await asyncio.gather(*map(call_within_limits, calls))
        finally:
            watchdog.cancel()
            await asyncio.wait([watchdog])
            threads.close()

    async def _call(self, call: Call, threads: Executor) -> Any:
        limit = asyncio.timeout(self.timeout * len(call.lengths) if self.timeout else None)
        try:
            async with limit:
                if self.function.is_async:
                    return await self.function(call)
                results = await asyncio.wrap_future(threads.submit(self.function, call))
                if inspect.isawaitable(results):
                    return await results
                return results
        except (Exception, SystemExit) as error:
            if limit.expired():
                return None
            return Failure.of(error)

    async def _exit_if_blocked(self) -> None:
        """End this process if a call never yields, as that holds up all calls and time limits."""
        with open(os.devnull, "w") as devnull:
            while self.timeout:
                # faulthandler's timer fires even while a call holds the GIL.
                faulthandler.dump_traceback_later(self.timeout + 1, exit=True, file=devnull)
                try:
                    await asyncio.sleep(0.5)
                finally:
                    faulthandler.cancel_dump_traceback_later()
