"""rollout.multi_turn.isolation=process: each conversation has a worker process to itself.

The rank holds stand-ins for the tools and the environment. They are pickled, and called there.
"""

import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from picoverl import user_code
from picoverl.extensions.multi_turn import tool_classes
from picoverl.runner.threads import Call
from picoverl.runner.pool import Pool
from picoverl.user_code import Outcome, as_text


class Processes:
    def __init__(self, files: Sequence[str], classes: str | None = None) -> None:
        self.files, self.classes, self.lock = files, classes, threading.Lock()
        self.pool: Pool | None = None  # not before it is needed, as --check never does

    def run(self, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        if not calls:
            return []
        with self.lock:
            if not self.pool:
                files = [*self.files, *filter(None, [self.classes])]
                self.pool = Pool(_Importing(self.files, self.classes), 1, files)
                self.pool.release(0)
        keys = [each.conversation for each in calls]
        outcomes = dict(self.pool.outcomes([each.function for each in calls], timeout, keys))
        return [outcomes[index] for index in range(len(calls))]

    run_plain = run

    def conversations(self) -> list[Any]:
        return list(self.pool.workers) if self.pool else []

    def release(self, conversation: Hashable) -> None:
        if self.pool:
            self.pool.release(conversation)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool = None


# In a worker


class _Importing:
    """Makes any call. Unpickling it imports the files, so that no call's time goes to that."""

    def __init__(self, files: Sequence[str], classes: str | None) -> None:
        self.files, self.classes = files, classes

    def __setstate__(self, state: dict[str, Any]) -> None:
        for path in state["files"]:
            _module(path)
        if state["classes"]:
            tool_classes.load(state["classes"])

    def __call__(self, call: Callable[[], Any]) -> Any:
        return call()


@functools.cache
def _module(path: str) -> Any:
    return user_code.load_module("rollout.multi_turn", path)


def use_tool(path: str, name: str, /, **arguments: Any) -> Any:
    return _then(getattr(_module(path), name)(**arguments), as_text)


class Environment:
    """Stands for the one that this worker holds."""

    real: Any = None

    def __init__(self, path: str, name: str, /, **inputs: Any) -> None:
        Environment.real = getattr(_module(path), name)(**inputs)

    def step(self, message: str) -> Any:
        return _then(Environment.real.step(message), _as_plain_values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_use_method, name)

    def close(self) -> Any:
        real, Environment.real = Environment.real, None
        return _then(real.close(), lambda _: None) if hasattr(real, "close") else None


def _use_method(name: str, /, **arguments: Any) -> Any:
    def plain(value: Any) -> Any:
        if name == "get_reward" and hasattr(value, "__float__"):
            return float(value)
        return None if value is None else as_text(value)

    return _then(getattr(Environment.real, name)(**arguments), plain)


def _then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """What goes back to the rank is converted first, as it may not pickle."""

    async def later(result: Awaitable[Any]) -> Any:
        return convert(await result)

    return later(result) if inspect.isawaitable(result) else convert(result)


def _as_plain_values(result: Any) -> Any:
    try:
        observation, reward, done = result
        return as_text(observation), float(0 + reward), bool(done)
    except (TypeError, ValueError):
        return repr(result)  # for the rank's complaint
