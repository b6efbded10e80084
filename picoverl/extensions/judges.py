"""Reward functions that wait on a service, such as an LLM judge.

Their calls run concurrently, within reward.max_concurrent and reward.max_rpm. They share one worker
process of one rank, which reports each call's start and end as they happen. So if a call blocks or
kills that process, the rank loses no result and still knows when the next call may start. It makes
the calls that were open again, each alone in a process, where only the guilty one can fail.

The worker loads this file, so it imports no torch.
"""

import asyncio
import enum
import inspect
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from picoverl.runner.calls import Outcome
from picoverl.runner.pool import Pool, as_outcome
from picoverl.runner.threads import Executor
from picoverl.runner.worker import Failure, reporter
from picoverl.scoring.functions import Call, RewardFunction

if TYPE_CHECKING:
    from config import RewardConfig

SHARED_WORKER = 0  # its key in the pool
TICK = 0.05  # seconds between the shared worker's signs of life


class State(enum.Enum):
    """What the worker reports of a call, other than its results or its `Failure`."""

    STARTED = enum.auto()
    TIMED_OUT = enum.auto()
    HELD_UP = enum.auto()  # the event loop was blocked so often that the call had no fair chance


class Request(NamedTuple):
    calls: dict[int, Call]  # by index
    last_start: float  # by `time.monotonic`, which a machine's processes share


def _is_rate_limit(result: Any) -> bool:
    return isinstance(result, Failure) and result.retry_after is not None


class Judge:
    """The rank calls `outcomes`, which has a worker call its own copy of this object."""

    last_start = -math.inf  # of any judge's call: the rate holds over functions, steps and runs

    def __init__(self, function: RewardFunction, cfg: "RewardConfig") -> None:
        self.function = function
        self.name = ("judge", function.name)  # the pool's name for this object
        self.max_concurrent = cfg.max_concurrent
        self.seconds_between_starts = 60 / cfg.max_rpm if cfg.max_rpm else 0.0
        # Without workers, calls run in the rank, where a debugger may hold them up.
        self.timeout = cfg.timeout if cfg.num_workers else math.inf

    def outcomes(
        self, pool: Pool, calls: list[Call], timeout: float
    ) -> Iterator[tuple[int, Outcome]]:
        """Make the calls, and yield each one's index and outcome. A rate limit ends them early."""
        waiting = dict(enumerate(calls))
        while waiting:
            outcomes, suspects = self._together(pool, waiting, timeout)
            for position, outcome in self._alone(pool, [calls[i] for i in suspects], timeout):
                outcomes[suspects[position]] = outcome
            for index, outcome in outcomes.items():
                del waiting[index]
                yield index, outcome
            if any(outcome.retry_after is not None for outcome in outcomes.values()):
                return

    def _together(
        self, pool: Pool, calls: dict[int, Call], timeout: float
    ) -> tuple[dict[int, Outcome], list[int]]:
        """Make calls in the shared worker, for as long as it lasts.

        Return the outcomes by index, and the calls that another call may have made fail.
        """
        states: dict[int, Any] = {}

        def on_report(report: tuple[int, Any] | None) -> None:
            if report is None:  # a sign of life
                return
            index, state = report
            if state is State.STARTED:
                Judge.last_start = time.monotonic()
            # A late result does not count, unless it shows that the call was only waiting, inside
            # its client, for a rate limit to lift.
            if states.get(index, State.STARTED) is State.STARTED or _is_rate_limit(state):
                states[index] = state

        message = (self.name, Request(calls, Judge.last_start))
        replies = pool.outcomes([message], timeout + TICK, [SHARED_WORKER], on_report=on_report)
        ((_, reply),) = replies

        outcomes: dict[int, Outcome] = {}
        unfinished = []
        for index, state in states.items():
            if isinstance(state, State):
                unfinished.append(index)
            else:
                outcomes[index] = as_outcome(state)
        if unfinished and SHARED_WORKER in pool.keys():  # noqa: SIM118
            pool.kill(SHARED_WORKER)  # only this ends those calls' threads and children

        suspects = []
        for index in unfinished:
            if states[index] is State.TIMED_OUT or (reply.timed_out and len(unfinished) == 1):
                outcomes[index] = Outcome.of_timeout(timeout)
            else:
                suspects.append(index)
        if not states:  # the worker was lost before its first call, and the next may be too
            suspects = list(calls)
        return outcomes, suspects

    def _alone(
        self, pool: Pool, calls: list[Call], timeout: float
    ) -> Iterator[tuple[int, Outcome]]:
        """Make the calls within the same limits, but with one at a time in each worker."""

        def wait_for_the_next_start() -> None:
            time.sleep(self.seconds_to_wait(Judge.last_start))
            Judge.last_start = time.monotonic()

        workers = max(1, min(pool.size, self.max_concurrent))
        keys = [position % workers for position in range(len(calls))]
        messages = [(self.function.name, call) for call in calls]
        return pool.outcomes(messages, timeout, keys, before_send=wait_for_the_next_start)

    def seconds_to_wait(self, last_start: float) -> float:
        return max(0.0, last_start + self.seconds_between_starts - time.monotonic())

    async def __call__(self, request: Request) -> None:
        await _SharedWorker(self, request).run()


class _SharedWorker:
    """Makes a request's calls on one event loop, and reports them to the rank."""

    def __init__(self, judge: Judge, request: Request) -> None:
        self.judge = judge
        self.waiting = deque(request.calls.items())
        self.last_start = request.last_start
        self.report = reporter.get()
        self.start_lock = asyncio.Lock()
        self.threads = Executor(len(request.calls))
        self.free_seconds = 0.0  # a clock that stands still while a call blocks the loop

    async def run(self) -> None:
        """Return when no call is left to start, or no slot to start it in."""
        count = min(self.judge.max_concurrent, len(self.waiting))
        slots = asyncio.gather(*[self._fill_a_slot() for _ in range(count)])
        with closing(self.threads):
            while not slots.done():
                before = time.monotonic()
                await asyncio.wait([slots], timeout=TICK)
                self.free_seconds += min(time.monotonic() - before, 2 * TICK)
                self.report(None)
        slots.result()

    async def _fill_a_slot(self) -> None:
        """Make one call after another. One that is given up keeps the slot, as it may run on."""
        while True:
            async with self.start_lock:
                if self.waiting:
                    await asyncio.sleep(self.judge.seconds_to_wait(self.last_start))
                if not self.waiting:  # a rate limit may have emptied it meanwhile
                    return
                index, call = self.waiting.popleft()
                task = asyncio.create_task(self._call(index, call))
                await asyncio.sleep(0)  # the task sets `last_start` before the next slot reads it
            if state := await self._wait_for(task, self.judge.timeout * len(call.lengths)):
                self.report((index, state))
                task.cancel()
                await asyncio.wait([task], timeout=1)  # for its `finally` clauses
                return

    async def _wait_for(self, task: asyncio.Task[None], timeout: float) -> State | None:
        """Return why a call must be given up, or None if it ends in time."""
        deadline = self.free_seconds + timeout
        latest = time.monotonic() + 2 * (timeout + TICK)
        while not task.done():
            if self.free_seconds >= deadline:
                return State.TIMED_OUT
            if time.monotonic() >= latest:
                return State.HELD_UP
            await asyncio.wait([task], timeout=max(TICK, min(deadline - self.free_seconds, 1)))
        return None

    async def _call(self, index: int, call: Call) -> None:
        function = self.judge.function
        self.report((index, State.STARTED))
        self.last_start = time.monotonic()
        try:
            if function.is_async:
                results = function(call)
            else:
                results = await asyncio.wrap_future(self.threads.submit(function, call))
            if inspect.isawaitable(results):
                results = await results
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            results = Failure.of(error)
        if _is_rate_limit(results):
            self.waiting.clear()  # the rank sends those calls again, after a pause
        self.report((index, results))
