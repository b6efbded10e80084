"""A small process that forks the workers, and ends them with all that they have started.

A worker that was forked from a grown rank would keep every page that the rank later frees. And a
rank that is killed cannot clean up, but this process can: it adopts all orphans below it.
"""

import ctypes
import functools
import importlib
import json
import os
import pickle
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from picoverl import processes
from picoverl.runner.worker import Function, work

SECONDS_TO_EXIT = 2.0  # for workers to run their exit handlers, once the pool is closed
_NUMBER = struct.Struct("q")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_BOOT = f"""import json, sys
sys.path[:], sys.argv[:], *given = json.loads(sys.argv[1])
from {__name__} import main
main(*given)"""


class ForkServer:
    """The rank's side. With `libraries`, the server is a new interpreter that imports those, and
    each worker unpickles `function`. Without, it is a fork of this process as it is now."""

    def __init__(self, function: Function, libraries: Sequence[str] | None) -> None:
        with suppress(ValueError, OSError):  # each worker takes a descriptor
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.control, theirs = socket.socketpair()
        self.lock = threading.Lock()
        with theirs:
            if libraries is None:
                self.join = _fork(theirs, function)
            else:
                pickled = pickle.dumps(function)
                self.join = _spawn(theirs, libraries)
                with Connection(os.dup(self.control.fileno())) as pipe:
                    pipe.send_bytes(pickled)

    def start_worker(self) -> tuple[int, Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            return self._ask(0, theirs.fileno()), Connection(ours.detach())

    def end_worker(self, pid: int) -> int:
        """Its exit status, negative for a signal."""
        return self._ask(pid)

    def _ask(self, number: int, *descriptors: int) -> int:
        with self.lock, suppress(ConnectionError):
            socket.send_fds(self.control, [_NUMBER.pack(number)], descriptors)
            if reply := self.control.recv(_NUMBER.size):
                return int(_NUMBER.unpack(reply)[0])
        raise RuntimeError("The process that keeps the workers for your code was killed.")

    def close(self) -> None:
        with self.control, suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)  # unlike closing, whoever else holds it
            self.join()


def _fork(control: socket.socket, function: Function) -> Callable[[], Any]:
    parent = os.getpid()
    if pid := os.fork():
        return functools.partial(os.waitpid, pid, 0)
    try:
        _Server(control, parent).run(function)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # never back into the rank's own code


def _spawn(control: socket.socket, libraries: Sequence[str]) -> Callable[[], Any]:
    given = [list(map(str, sys.path)), sys.argv, control.fileno(), os.getpid(), libraries]
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, json.dumps(given)],
        stdin=subprocess.DEVNULL,
        env={"OMP_NUM_THREADS": "1", **os.environ},
        pass_fds=[control.fileno()],
    ).wait


def main(descriptor: int, parent: int, libraries: list[str]) -> None:
    os.set_inheritable(descriptor, False)
    server = _Server(socket.socket(fileno=descriptor), parent)
    with Connection(os.dup(descriptor)) as pipe:
        function = pipe.recv_bytes()
    for name in libraries:
        with suppress(ImportError):  # the worker will say so, if it matters
            importlib.import_module(name)
    server.run(function)


class _Server:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self.control, self.parent = control, parent
        self.pipes: dict[int, socket.socket] = {}  # of the live workers, by their process ids
        self.statuses: dict[int, int] = {}  # of the dead ones
        os.setsid()  # the rank decides what Ctrl-C means
        for number in processes.SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def run(self, function: Function | bytes) -> None:
        """It returns in the workers too, so that they exit as a script does."""
        if pipe := self._serve():
            self._become_a_worker()
            return work(Connection(pipe.detach()), function)
        for pipe in self.pipes.values():
            _hang_up(pipe)
        deadline = time.monotonic() + SECONDS_TO_EXIT
        while self._reap() and self.pipes and time.monotonic() < deadline:
            time.sleep(0.005)
        deadline += SECONDS_TO_EXIT
        while self._reap() and time.monotonic() < deadline:  # again, for those started meanwhile
            processes.end_descendants()
            time.sleep(0.005)

    def _serve(self) -> socket.socket | None:
        """Until the rank closes the pool or dies. In a new worker, it returns that one's pipe."""
        requests = select.poll()
        requests.register(self.control, select.POLLIN)
        with suppress(ConnectionError):
            while os.getppid() == self.parent:
                self._reap()
                if not requests.poll(100):
                    continue
                request, descriptors, *_ = socket.recv_fds(self.control, _NUMBER.size, 1)
                if not request:
                    break
                if not descriptors:
                    reply = self._end(_NUMBER.unpack(request)[0])
                else:
                    pipe = socket.socket(fileno=descriptors[0])
                    if not (reply := os.fork()):
                        pipe.set_inheritable(False)
                        return pipe
                    self.pipes[reply] = pipe
                self.control.sendall(_NUMBER.pack(reply))
        return None

    def _end(self, pid: int) -> int:
        if pid in self.pipes:
            processes.end_descendants(pid, and_itself=True)
            self._bury(*os.waitpid(pid, 0))
        return self.statuses.pop(pid)

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        with suppress(ChildProcessError):
            while (dead := os.waitpid(-1, os.WNOHANG))[0]:
                self._bury(*dead)
            return True
        return False

    def _bury(self, pid: int, status: int) -> None:
        if pipe := self.pipes.pop(pid, None):
            self.statuses[pid] = os.waitstatus_to_exitcode(status)
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            _hang_up(pipe)  # so the rank hears of it, though a child may hold the pipe open
            pipe.close()

    def _become_a_worker(self) -> None:
        for other in (self.control, *self.pipes.values()):
            other.close()
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in processes.SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        # Or all workers would draw the same numbers.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # a fork has none of its parent's threads
            torch.default_generator.seed()
        if random := sys.modules.get("numpy.random"):
            random.seed()


def _hang_up(pipe: socket.socket) -> None:
    with suppress(OSError):
        pipe.shutdown(socket.SHUT_RDWR)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
