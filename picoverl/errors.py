"""Mistakes that the user can fix: one message, no traceback, exit status 2."""

import difflib
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO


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
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def notice(message: str, file: TextIO | None = None) -> None:
    """Print on rank 0, by default to standard error. It works before the ranks have met."""
    if os.environ.get("RANK", "0") == "0":
        file = file or sys.stderr
        clear_the_bar = "\r\x1b[K" if file.isatty() else ""
        print(clear_the_bar + printable(message), file=file, flush=True)


@contextmanager
def exit_on_config_error() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text must not crash an ASCII terminal
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except ConfigError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first rank usually has the same complaint, and once it exits torchrun ends
            # this one. A rank that outlives the wait has a problem of its own to report.
            time.sleep(10)
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
