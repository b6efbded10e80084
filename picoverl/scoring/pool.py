"""Calls a function in worker processes, under a time limit that no loop in it can escape.

A thread cannot be stopped, and an alarm can be caught or replaced. A process can be killed.
"""

import asyncio
import ctypes
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch

from picoverl import interrupt
from picoverl.user_code import Outcome

LARGEST_SHARE = 64
_PR_SET_PDEATHSIG = 1


class CallError(Exception):
    """A failure as text, since not every exception survives the way between processes."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


class Pool:
    """Workers are forked, so `function` may be a closure, and may keep state between calls.

    With a size of 0 it is called in this process, with no time limit.
    """

    def __init__(self, function: Callable[[Any], Any], size: int) -> None:
        self.function = function
        self.loop: asyncio.AbstractEventLoop | None = None
        self.workers: dict[Connection, Any] = {}
        for _ in range(size):
            self._start_worker()

    def outcomes(self, arguments: Sequence[Any], timeout: float) -> Iterator[tuple[int, Outcome]]:
        """Each call's index and outcome, as they finish. Read it to its end, or close the pool."""
        # One by one, so that a call that changes its argument cannot change another call's.
        copies = [pickle.dumps(argument) for argument in arguments]
        if not self.workers:
            for index, copy in enumerate(copies):
                yield index, _outcome(index, *self._attempt(copy))
            return
        waiting = list(range(len(arguments)))
        shares: dict[Connection, list[int]] = {}  # the calls that each busy worker still owes
        deadlines: dict[Connection, float] = {}  # for the first of those
        while waiting or shares:
            for pipe in self.workers:
                if waiting and pipe not in shares:
                    shares[pipe] = self._take_share(waiting)
                    pipe.send([copies[index] for index in shares[pipe]])
                    deadlines[pipe] = time.monotonic() + timeout
            patience = min(deadlines[pipe] for pipe in shares) - time.monotonic()
            ready, now = wait(list(shares), max(0.0, patience)), time.monotonic()
            for pipe, share in list(shares.items()):
                if pipe not in ready and now < deadlines[pipe]:
                    continue
                index, outcome = share.pop(0), Outcome.late(timeout)
                if pipe in ready:
                    outcome = _outcome(index, *self._receive(pipe))
                    deadlines[pipe] = now + timeout
                if outcome.timed_out or (outcome.error and not self.workers[pipe].is_alive()):
                    waiting += share
                    share.clear()
                    self._end_worker(pipe)
                    self._start_worker()
                if not share:
                    del shares[pipe]
                yield index, outcome

    def _take_share(self, waiting: list[int]) -> list[int]:
        """Many calls to a message, and fewer towards the end, so that all workers end together.

        Neighbours go to different workers, as the samples of one prompt tend to be slow together.
        """
        workers = len(self.workers)
        places = slice(0, min(len(waiting) // 4, LARGEST_SHARE * workers) + 1, workers)
        share = waiting[places]
        del waiting[places]
        return share

    def close(self) -> None:
        for pipe in list(self.workers):
            self._end_worker(pipe)

    def _receive(self, pipe: Connection) -> Any:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            self.workers[pipe].join(1)
            return None, f"Its process died, with exit status {self.workers[pipe].exitcode}."

    def _attempt(self, argument: bytes) -> tuple[Any, str | None]:
        try:
            result = self.function(pickle.loads(argument))
            if inspect.isawaitable(result):
                self.loop = self.loop or asyncio.new_event_loop()  # kept for its open sessions
                result = self.loop.run_until_complete(result)
        except (Exception, SystemExit):
            return None, traceback.format_exc()
        return result, None

    def _start_worker(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        # No daemon, since those may not start processes, and scorers that run code do.
        process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(theirs, ours)
        )
        process.start()
        theirs.close()
        self.workers[ours] = process

    def _end_worker(self, pipe: Connection) -> None:
        process = self.workers.pop(pipe)
        process.kill()
        process.join()
        pipe.close()

    def _serve(self, pipe: Connection, parents_end: Connection) -> None:
        for other in (parents_end, *self.workers):
            other.close()
        if sys.platform == "linux":  # die with the rank, even if that is killed
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in interrupt.SIGNALS:  # the rank decides what a signal to its group means
            signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        torch.set_num_threads(1)  # a fork has none of its parent's threads
        torch.default_generator.seed()  # or all workers would draw the same numbers
        np.random.seed()
        try:
            while True:
                for argument in pipe.recv():
                    outcome = self._attempt(argument)
                    sys.stdout.flush()
                    pipe.send(outcome)
        except (EOFError, BrokenPipeError):
            return


def _outcome(index: int, result: Any, failure: str | None) -> Outcome:
    return Outcome(result) if failure is None else Outcome(error=CallError(index, failure))
