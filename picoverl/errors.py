"""Report mistakes that the user can fix: one message, no traceback, and exit status 2."""

import difflib
import io
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from picoverl.redaction import redact

# It is set when printing fails. The run then stops, as it does at a signal: see interrupt.py.
output_is_closed = threading.Event()


class ConfigError(Exception):
    """A bad setting, file or model path. Each argument describes one problem and its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*map(redact, problems))  # a Python caller gets it without `say`

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n  - ".join([f"{len(self.args)} problems", *map(str, self.args)])


class Problems:
    """Collects mistakes, so that the user can be told of all of them at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, *problems: str) -> None:
        for problem in problems:
            if problem not in self.found:
                self.found.append(problem)

    def check_choice(self, key: str, value: str, known: Collection[str]) -> None:
        """Add a problem if a setting's value is not one of the `known` ones."""
        if value not in known:
            self.add(unknown_choice(key, value, known))

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Catch a `ConfigError` from the block, and add its problems."""
        try:
            yield
        except ConfigError as error:
            self.add(*error.args)

    def raise_if_any(self) -> None:
        if self.found:
            raise ConfigError(*self.found)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known word, or "" if none is close."""
    by_lower_case = {name.lower(): name for name in known if name != word}
    closest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if not closest:
        return ""
    return f" Did you mean {by_lower_case[closest[0]]}?"


def unknown_choice(key: str, value: str, known: Collection[str]) -> str:
    """Return the message for a setting whose value is not one of the `known` ones."""
    choices = ", ".join(known)
    return f"{key}: there is no {value}.{did_you_mean(value, known)} Choose from: {choices}."


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its class's name if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Hide secrets, and escape control characters so that no text can drive the terminal."""
    characters = []
    for character in redact(text):
        if character.isprintable() or character == "\n":
            characters.append(character)
        else:
            characters.append(repr(character)[1:-1])
    return "".join(characters)


@contextmanager
def unless_closed(file: TextIO) -> Iterator[None]:
    """Let the block print to `file` without raising, since that could break an update or a save."""
    try:
        yield
        file.flush()
    except OSError:  # a closed pipe or terminal, or a log on a full disk
        with open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), file.fileno())
        output_is_closed.set()


def say(message: str, file: TextIO | None = None) -> None:
    """Print on this rank, by default to standard error."""
    file = file or sys.stderr
    text = printable(message)
    with unless_closed(file):
        if file.isatty():
            text = "\r\x1b[K" + text  # erase the progress bar's line first
        print(text, file=file)


def notice(message: str, file: TextIO | None = None) -> None:
    """Print on rank 0 only. This works before the process group exists."""
    if os.environ.get("RANK", "0") == "0":
        say(message, file)


def say_traceback(error: BaseException) -> None:
    """Print a traceback with control characters escaped, as it may quote a row or a response."""
    say("".join(traceback.format_exception(error)).rstrip())


@contextmanager
def exit_on_config_error() -> Iterator[None]:
    """Turn a `ConfigError` into its message and exit status 2. Use it around a whole program."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.excepthook = lambda kind, error, trace: say_traceback(error)
    try:
        yield
    except BrokenPipeError:
        if not _is_closed(sys.stdout):
            raise
        raise SystemExit(128 + signal.SIGPIPE) from None  # as in `--help | head`
    except ConfigError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first rank usually has the same error, and once it exits torchrun ends this
            # rank. A rank that is still alive after the wait has a different error to report.
            time.sleep(10)
        say(f"error: {error}")
        raise SystemExit(2) from None
    finally:
        with unless_closed(sys.stdout):  # flush here, or Python reports a closed pipe at exit
            pass


def _is_closed(pipe: TextIO) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLERR)
    return bool(poll.poll(0))
