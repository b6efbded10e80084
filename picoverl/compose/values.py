"""Parse a value on the command line by Hydra's grammar: `1e-6`, `'a, b'`, `[x, y]`, `{k: v}`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from picoverl.errors import ConfigError

MISSING = "???"
MAX_DEPTH = 32
MAX_SWEEP = 1000  # runs

Keys = tuple[Any, ...]  # the path from the root of a tree to one of its nodes

_DIGITS = r"\d(_?\d)*"
_INTEGER = r"(0|[1-9](_?\d)*)"
_DECIMAL = rf"({_INTEGER}\.|{_INTEGER}?\.{_DIGITS})"
_SCIENTIFIC = rf"({_INTEGER}|{_DECIMAL})e[+-]?{_DIGITS}"
_INT = re.compile(rf"[+-]?{_INTEGER}", re.ASCII)
_FLOAT = re.compile(rf"[+-]?({_DECIMAL}|{_SCIENTIFIC}|inf|nan)", re.IGNORECASE | re.ASCII)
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


def leaves(tree: dict[Any, Any], prefix: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield the keys and the value of each leaf. A list or an empty mapping is a leaf."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def under(keys: Keys, value: Any) -> Any:
    """Return a tree that has only this value, under these keys."""
    for key in reversed(keys):
        value = {key: value}
    return value


def merge(old: Any, new: Any) -> Any:
    """Merge mappings key by key. `???` keeps the old value, and anything else replaces it."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old if plain(new) == MISSING else new
    merged = old | new
    for key in old.keys() & new.keys():
        merged[key] = merge(old[key], new[key])
    return merged


def plain(node: Any) -> Any:
    """Return a copy of the tree in which each `Bare` is the value that its spelling suggests."""
    if isinstance(node, dict):
        return {key: plain(child) for key, child in node.items()}
    if isinstance(node, list):
        return list(map(plain, node))
    if isinstance(node, Bare):
        return node.value
    return node


def parse_value(text: str) -> Any:
    """Parse one value. Whatever the grammar rejects (`a,b`, `[oops`) is taken as text."""
    reader = _Reader(text)
    with suppress(ValueError):
        value = reader.value(depth=0)
        if reader.is_at_end():
            return value
    return text


def sweep(text: str) -> list[str]:
    """Return the texts that `a,b`, `choice(a,b)` or `range(1,4)` stands for under --multirun."""
    if match := re.fullmatch(r"range\((-?\d+(?:, *-?\d+){0,2})\)", text):
        try:
            numbers = range(*map(int, match[1].split(",")))
        except ValueError:  # a step of 0
            return []
        return list(map(str, numbers[: MAX_SWEEP + 1]))  # enough for the caller to refuse
    reader = _Reader(re.sub(r"(?s)\Achoice\((.*)\)\Z", r"\1", text))
    texts: list[str] = []
    with suppress(ValueError):
        while not texts or reader.take(","):
            start = reader.position
            reader.value(depth=0)
            texts.append(reader.text[start : reader.position].strip())
        if reader.is_at_end():
            return texts
    return [text]


def interpolation_end(text: str, start: int) -> int:
    """Return the index just past the `}` that closes the `${` at `start`."""
    depth, open_quote = 0, ""
    for index in range(start + 1, len(text)):
        char = text[index]
        if text[index - 1] == "\\":
            continue
        if open_quote:
            if char == open_quote:
                open_quote = ""
        elif char in "'\"":
            open_quote = char
        elif char == "{":
            depth += 1
        elif char == "}":
            depth -= 1
            if depth == 0:
                return index + 1
    raise ValueError("a ${ is never closed")


class _Reader:
    """A recursive-descent parser. It raises `ValueError` where the grammar rejects the text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def peek(self) -> str:
        """Skip spaces, and return the next character, or "" at the end."""
        while self.text.startswith((" ", "\t"), self.position):
            self.position += 1
        return self.text[self.position : self.position + 1]

    def is_at_end(self) -> bool:
        return self.peek() == ""

    def take(self, char: str) -> bool:
        """Move past this character if it is next, and return whether it was."""
        if self.peek() != char:
            return False
        self.position += 1
        return True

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
        """Move past a comma or the closing bracket, and return whether another item follows."""
        if self.take(closer):
            return False
        if so_far and not self.take(","):
            raise ValueError("expected a comma")
        return True

    def scalar(self, until: str) -> str | Bare:
        """Read a quoted text, or else everything before the first character of `until`."""
        if self.peek() in ("'", '"'):
            return self.quoted()
        start, unescaped = self.position, ""
        while self.position < len(self.text) and self.text[self.position] not in until:
            end = self.position + 1
            if self.text.startswith("${", self.position):
                end = interpolation_end(self.text, self.position)
            elif self.text[self.position] == "\\" and self.text.startswith(_ESCAPABLE, end):
                self.position += 1  # drop the backslash, and keep the character after it
                end += 1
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
        """Read a quoted text. Backslashes escape only where they precede the quote character."""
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
