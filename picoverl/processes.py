"""Sees to it that no process outlives the one that it is there for."""

import atexit
import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from picoverl import PARENT

SECONDS_TO_SAVE = 25
_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU")
SIGNALS = tuple(signal.Signals[name] for name in _NAMES)  # those that ask a run to stop
_inherited: list[psutil.Process] = []  # the shell's own, such as a `tee` for the output


def descendants(pid: int | None = None) -> list[psutil.Process]:
    """By default, those of this process."""
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def end_descendants(pid: int | None = None, and_itself: bool = False) -> None:
    if pid and and_itself:
        os.kill(pid, signal.SIGSTOP)  # so that it starts no more
    spared = {each for child in _inherited for each in (child, *descendants(child.pid))}
    for each in set(descendants(pid)) - spared:
        with suppress(psutil.Error):
            command = " ".join(each.as_dict(["cmdline"])["cmdline"] or "")
            # Python's own tracker ends by itself, once it has freed the others' shared memory.
            if "multiprocessing.resource_tracker" not in command:
                each.kill()
    if pid and and_itself:
        os.kill(pid, signal.SIGKILL)


def end_descendants_at_exit() -> None:
    """From now on, what this process starts ends with it, and it ends with its torchrun."""
    _inherited.extend(descendants())
    atexit.register(end_descendants)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_watch_torchrun, daemon=True).start()


def _watch_torchrun() -> None:
    """If it is killed, do as it would have: ask this rank to stop, and then kill it."""
    while os.getppid() == PARENT:
        time.sleep(0.5)
    if callable(signal.getsignal(signal.SIGTERM)):  # training has begun
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)
    end_descendants()
    os.kill(os.getpid(), signal.SIGKILL)
