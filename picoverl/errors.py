"""Mistakes that the user can fix: one message, no traceback, exit status 2."""

import difflib
import io
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

output_is_closed = threading.Event()  # a run stops at that, as it does at a signal


class ConfigError(Exception):
    """A bad setting, file or model path. Each argument is one problem and its fix."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return f"{len(self.args)} problems" + "".join(f"\n  - {each}" for each in self.args)


class Problems:
    """Collects mistakes, so that the user hears of all of them at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, *problems: str) -> None:
        self.found += [problem for problem in problems if problem not in self.found]

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.add(*error.args)

    def raise_if_any(self) -> None:
        if self.found:
            raise ConfigError(*self.found)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    spelt = {each.lower(): each for each in known if each != word}
    nearest = difflib.get_close_matches(word.lower(), spelt, n=1)
    return f" Did you mean {spelt[nearest[0]]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


@contextmanager
def unless_closed(file: TextIO) -> Iterator[None]:
    """Around printing, which must not raise in the midst of an update or a save."""
    try:
        yield
        file.flush()
    except OSError:  # a closed pipe or terminal, or a log on a full disk
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
        output_is_closed.set()


def say(message: str, file: TextIO | None = None) -> None:
    """Print on this rank, by default to standard error."""
    file = file or sys.stderr
    with unless_closed(file):
        clear_the_bar = "\r\x1b[K" if file.isatty() else ""
        print(clear_the_bar + printable(message), file=file)


def notice(message: str, file: TextIO | None = None) -> None:
    """Print on rank 0. It works before the ranks have met."""
    if os.environ.get("RANK", "0") == "0":
        say(message, file)


def say_traceback(error: BaseException) -> None:
    """An exception's message may quote a row or a response."""
    say("".join(traceback.format_exception(error)).rstrip())


@contextmanager
def exit_on_config_error() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:
        if not _is_closed(sys.stdout):
            raise
        raise SystemExit(128 + signal.SIGPIPE) from None  # as in `--help | head`
    except ConfigError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first rank usually has the same complaint, and once it exits torchrun ends
            # this one. A rank that outlives the wait has a problem of its own to report.
            time.sleep(10)
        say(f"error: {error}")
        raise SystemExit(2) from None
    finally:
        with unless_closed(sys.stdout):  # else Python complains of it at exit
            pass


def _is_closed(pipe: TextIO) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLERR)
    return bool(poll.poll(0))
