"""Hydra's grammar for a value on the command line: `1e-6`, `'a, b'`, `[x, y]`, `{k: v}`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from picoverl.errors import ConfigError

MISSING = "???"
MAX_DEPTH = 32
MAX_SWEEP = 1000  # runs

Keys = tuple[Any, ...]  # the way from the root of a tree to one of its nodes

_DIGITS = r"\d(_?\d)*"
_WHOLE = r"(0|[1-9](_?\d)*)"
_POINT = rf"({_WHOLE}\.|{_WHOLE}?\.{_DIGITS})"
_INT = re.compile(rf"[+-]?{_WHOLE}", re.ASCII)
_FLOAT = re.compile(rf"[+-]?({_POINT}|({_WHOLE}|{_POINT})e[+-]?{_DIGITS}|inf|nan)", re.I | re.ASCII)
_WORDS = {"null": None, "true": True, "false": False}
_ESCAPABLE = tuple("\\()[]{}:=, \t")


@dataclass(frozen=True)
class Bare:
    """An unquoted scalar: what its spelling suggests, and the spelling itself.

    Only a setting's declared type can tell whether `0123` is a number or a name.
    """

    value: Any
    text: str


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def leaves(tree: dict[Any, Any]) -> Iterator[tuple[Keys, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from (((key, *keys), leaf) for keys, leaf in leaves(value))
        else:
            yield (key,), value


def plain(node: Any) -> Any:
    """A copy of the tree in which every scalar is what its spelling suggests."""
    if isinstance(node, dict):
        return {key: plain(child) for key, child in node.items()}
    if isinstance(node, list):
        return [plain(child) for child in node]
    return node.value if isinstance(node, Bare) else node


def parse_value(text: str) -> Any:
    """Parse one value. Whatever the grammar rejects (`a,b`, `[oops`) is taken as text."""
    reader = _Reader(text)
    try:
        value = reader.value(depth=0)
    except ValueError:
        return text
    return value if reader.peek() == "" else text


def sweep(text: str) -> list[str]:
    """The texts that `a,b`, `choice(a,b)` or `range(1,4)` stands for under --multirun."""
    if match := re.fullmatch(r"range\((-?\d+(?:, *-?\d+){0,2})\)", text):
        start, *rest = map(int, match[1].split(","))
        numbers = range(start, *rest) if 0 not in rest[1:] else range(0)
        return list(map(str, numbers[: MAX_SWEEP + 1]))
    reader, texts = _Reader(re.sub(r"(?s)\Achoice\((.*)\)\Z", r"\1", text)), list[str]()
    try:
        while not texts or reader.take(","):
            start = reader.position
            reader.value(depth=0)
            texts.append(reader.text[start : reader.position].strip())
    except ValueError:
        return [text]
    return texts if reader.peek() == "" else [text]


def interpolation_end(text: str, start: int) -> int:
    """The index just past the `}` that closes the `${` at `start`."""
    depth, quote = 0, ""
    for index in range(start + 1, len(text)):
        char = text[index]
        if text[index - 1] == "\\":
            continue
        if quote:
            quote = "" if char == quote else quote
        elif char in "'\"":
            quote = char
        elif char in "{}":
            depth += 1 if char == "{" else -1
            if depth == 0:
                return index + 1
    raise ValueError("a ${ is never closed")


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while self.text[self.position : self.position + 1] in (" ", "\t"):
            self.position += 1
        return self.text[self.position : self.position + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self.position += found
        return found

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ConfigError(f"A value is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if self.take("["):
            items: list[Any] = []
            while self.has_more("]", items):
                items.append(self.value(depth + 1))
            return items
        if self.take("{"):
            pairs: dict[Any, Any] = {}
            while self.has_more("}", pairs):
                key = plain(self.scalar(until=":,[]{}"))
                if not self.take(":"):
                    raise ValueError("expected a colon")
                pairs[key] = self.value(depth + 1)
            return pairs
        return self.scalar(until=",[]{}")

    def has_more(self, closer: str, so_far: list[Any] | dict[Any, Any]) -> bool:
        if self.take(closer):
            return False
        if so_far and not self.take(","):
            raise ValueError("expected a comma")
        return True

    def scalar(self, until: str) -> str | Bare:
        if self.peek() in ("'", '"'):
            return self.quoted()
        start, unescaped = self.position, ""
        while self.position < len(self.text) and self.text[self.position] not in until:
            end = self.position + 1
            if self.text.startswith("${", self.position):
                end = interpolation_end(self.text, self.position)
            elif self.text[self.position] == "\\" and self.text.startswith(_ESCAPABLE, end):
                self.position, end = end, end + 1
            unescaped += self.text[self.position : end]
            self.position = end
        text = self.text[start : self.position].rstrip()
        if not text:
            raise ValueError("expected a value")
        if _INT.fullmatch(text):
            return Bare(int(text), text)
        if _FLOAT.fullmatch(text):
            return Bare(float(text), text)
        return Bare(_WORDS.get(text.lower(), unescaped.rstrip()), text)

    def quoted(self) -> str:
        """Backslashes escape only where they stand before the quote character."""
        quote, result = self.text[self.position], ""
        self.position += 1
        for match in re.compile(rf"(\\*){quote}").finditer(self.text, self.position):
            pairs, is_escaped = divmod(len(match[1]), 2)
            result += self.text[self.position : match.start()] + "\\" * pairs
            self.position = match.end()
            if not is_escaped:
                return result
            result += quote
        raise ValueError("a quote is never closed")
