"""What the generating ranks of separate_async do: one job after another, each with new weights.

They hold nothing that a checkpoint needs. So one that cannot go on says why and leaves with status
0, lest torchrun end the training ranks before those have saved. The failure is theirs to report.
"""

from __future__ import annotations

import json
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress
from types import ModuleType
from typing import Any

from picoverl import distributed, interrupt
from picoverl.errors import ConfigError, first_line, say_traceback
from picoverl.forward.model import PolicyModel
from picoverl.extensions.asynchronous.bridge import Bridge, bridge
from picoverl.extensions.sft import settings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_ppo import Setup

FAILURE, ABANDONED = "failure", "abandoned"


def serve(setup: Setup, rollout: ModuleType) -> bool:
    """All ranks call it. The training ranks return False at once."""
    link = bridge(modes.generating_ranks(setup.config))
    if not link.is_generator:
        return False
    try:
        with ExitStack() as stack:
            stack.enter_context(interrupt.handling_signals())
            if setup.interaction:
                stack.enter_context(closing(setup.interaction))
            is_done = threading.Event()
            stack.callback(is_done.set)
            threading.Thread(target=_watch, args=[link, is_done], daemon=True).start()
            is_packed = PolicyModel(setup.policy.empty_policy(), 1.0).is_packed
            _work(
                link, rollout.make_engine(setup.config, setup.policy, is_packed, setup.interaction)
            )
    except BaseException as error:
        _leave(link, error)
    return True


def _work(link: Bridge, engine: Any) -> None:
    while True:
        link.jobs += 1
        link.wait_for(f"job {link.jobs}")
        if (job := link.share(None, 0)) is None:
            return
        start, (backlog, arguments) = time.perf_counter(), job
        if backlog:
            result = backlog.advance(engine, link.receive_weights(), *arguments) or backlog
        else:
            result = engine.generate(*arguments, link.receive_weights())
        seconds = time.perf_counter() - start
        link.announce(f"result {link.jobs}")
        link.wait_for(f"fetching {link.jobs}")
        link.share((result, seconds) if distributed.rank() == 0 else None, 1)


def _watch(link: Bridge, is_done: threading.Event) -> None:
    """The training ranks may be on another machine, whose torchrun will not end these."""
    with suppress(RuntimeError):  # torchrun keeps the store, and may be gone
        while not link.store.check([ABANDONED]):
            if is_done.wait(0.5):
                return
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _leave(link: Bridge, error: BaseException) -> None:
    kind = type(error).__name__ if isinstance(error, interrupt.Stop | ConfigError) else "error"
    words = f"{type(error).__name__}: {first_line(error)}" if kind == "error" else error.args[0]
    news = json.dumps([kind, words, distributed.rank()])
    with suppress(RuntimeError):
        is_first = link.store.compare_set(FAILURE, "", news).decode() == news
        if is_first and kind == "error" and not link.store.check([ABANDONED]):
            say_traceback(error)
    distributed.exit_immediately(0)


def failure(link: Bridge) -> BaseException:
    """For the training ranks to raise."""
    kind, words, rank = json.loads(link.store.get(FAILURE))
    if kind == "error":
        return RuntimeError(f"Generating rank {rank} has failed, with {words}")
    return interrupt.Stop(words) if kind == "Stop" else ConfigError(words)
