"""Makes sure that no child process outlives its rank, and no rank outlives its torchrun."""

import atexit
import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from picoverl import PARENT
from picoverl.runner import user_pools

SECONDS_TO_SAVE = 25
SIGNALS = (  # these ask a run to stop
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
_inherited: list[psutil.Process] = []  # children that the shell started, such as a `tee`


def descendants(pid: int | None = None) -> list[psutil.Process]:
    """Return all processes below one, by default this one."""
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def end_descendants(pid: int | None = None) -> None:
    """Kill all processes below one, by default this one, except those that the shell started."""
    spared = set(_inherited)
    for child in _inherited:
        spared.update(descendants(child.pid))
    for process in set(descendants(pid)) - spared:
        with suppress(psutil.Error):
            command = " ".join(process.as_dict(["cmdline"])["cmdline"] or [])
            # Python's own tracker ends by itself, once it has freed the others' shared memory.
            if "multiprocessing.resource_tracker" not in command:
                process.kill()


def end_tree(pid: int) -> None:
    """Kill a process and all processes below it."""
    os.kill(pid, signal.SIGSTOP)  # so that it starts no more
    end_descendants(pid)
    os.kill(pid, signal.SIGKILL)


def end_descendants_at_exit() -> None:
    """Make every process that this one starts end with it, and make it end with its torchrun."""
    _inherited.extend(descendants())
    user_pools.abandon_at_exit()
    atexit.register(end_descendants)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_watch_torchrun, daemon=True).start()


def _watch_torchrun() -> None:
    """If torchrun is killed, do as it would have done: ask this rank to stop, and then kill it."""
    while os.getppid() == PARENT:
        time.sleep(0.5)
    if callable(signal.getsignal(signal.SIGTERM)):  # training has begun
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)
    end_descendants()
    os.kill(os.getpid(), signal.SIGKILL)
