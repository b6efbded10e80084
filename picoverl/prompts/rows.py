"""Reads a row as users write them: finds its columns, and turns its prompt into messages.

A bad row raises ValueError, and the caller adds the file and the row's number to the message.
"""

import ast
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import datasets

from picoverl import files
from picoverl.errors import ConfigError, first_line
from picoverl.prompts.tokens import Messages, is_plain

Row = dict[str, Any]

MAX_DEPTH = 32
MAX_LITERAL_CHARACTERS = 2**23  # Python's parser needs far more memory than the text that it reads
MEDIA_KINDS = ("image", "video", "audio")

# The start of a list of messages that is written as text, in JSON or in Python.
_MESSAGES_START = re.compile(
    r"""\s*\[\s*['"]?\{\s*"""  # the list opens, and then its first message
    r"""(?:\\?['"]\w+\\?['"]: ?(?:null|None), ?)*"""  # any null fields
    r"""\\?['"](?:role|content|from)\\?['"]\s*:"""  # a key that messages have
)
# What NumPy prints and Python cannot parse. Quoted text matches too, so that it is left alone.
_NUMPY_SYNTAX = re.compile(
    r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|"""
    r"(?P<no_comma>\}\s+(?=\{))|"
    r"(?P<call>\barray|\bnp\.\w+(?=\()|,\s*dtype=[\w'<]+)|"
    r"(?P<nan>\bnan\b)"
)
_PYTHON_SYNTAX = {"no_comma": "}, ", "call": "", "nan": "None"}


# Values


def plain(value: Any, depth: int = 0) -> Any:
    """Return the value in types that JSON can hold. Binary data becomes the path of a file."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it")
    if value is None:
        return None
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):  # this is how `datasets` stores media
            value = value | {"bytes": save_bytes(value["bytes"])}
        converted = {}
        for key, entry in value.items():
            if entry is not None:  # Parquet adds a null for every key that another row has
                converted[str(key)] = plain(entry, depth + 1)
        return converted
    if isinstance(value, list | tuple):
        return [plain(entry, depth + 1) for entry in value]
    if hasattr(value, "tolist"):  # a NumPy array or scalar
        return plain(value.tolist(), depth + 1)
    if isinstance(value, str | int | float):
        return value
    if value is ...:
        raise ValueError("NumPy has shortened a list in it")
    if isinstance(value, bytes):
        try:
            return value.decode()  # some writers do not mark text as text
        except UnicodeError:
            return save_bytes(value)
    if hasattr(value, "getexif"):  # a Pillow image
        from picoverl.extensions.media import decoders

        return save_bytes(decoders.as_png(value))
    return str(value)


@contextmanager
def writing_cache() -> Iterator[None]:
    """Turn a failed write to the `datasets` cache into a `ConfigError` that says how to move it."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write the cache of prompts in {datasets.config.HF_DATASETS_CACHE}: "
            f"{first_line(error)}. Set the variable HF_DATASETS_CACHE, which by default is in "
            "HF_HOME, to a folder that you can write to and that has space."
        ) from None


def media_folder() -> Path:
    """Return the folder for binary data. It is beside the prompt cache, on each machine."""
    return Path(datasets.config.HF_DATASETS_CACHE, "picoverl_media")


def save_bytes(content: bytes) -> str:
    """Write binary data to a file that is named by its hash, and return the path."""
    path = media_folder() / hashlib.sha256(content).hexdigest()[:32]
    write_once(path, content)
    return str(path)


def write_once(path: Path, content: bytes) -> None:
    """Write a file of the cache unless it exists. Several processes may do so at the same time."""
    if path.exists():
        return
    with writing_cache():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = files.partial(path).with_suffix(f".{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(path)


def parse_nested(value: Any, key: str) -> Any:
    """Parse a list or an object that is stored as text: as JSON, or as pandas writes it to CSV.

    Any other value is returned as it is. `key` names its column.
    """
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value):
        return value
    with suppress(ValueError, RecursionError):
        return plain(json.loads(value))

    def in_python(match: re.Match[str]) -> str:
        return _PYTHON_SYNTAX.get(match.lastgroup or "", match[0])

    if len(value) <= MAX_LITERAL_CHARACTERS:
        errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            literal = _NUMPY_SYNTAX.sub(in_python, value.strip())
            return plain(ast.literal_eval(literal))  # unlike `eval`, this runs no code
    raise ValueError(f"column {key} holds a list or an object that cannot be read. Save it as JSON")


def column(row: Any, key: str) -> Any:
    """Return a column's value, or None. A dot in `key` reaches into a nested column.

    Case is ignored, unless two columns differ only by it.
    """
    if not isinstance(row, dict):
        return None
    if key in row:
        return row[key]
    matches = [value for name, value in row.items() if name.lower() == key.lower()]
    if len(matches) == 1:
        return matches[0]
    outer, _, inner = key.partition(".")
    if not inner:
        return None
    return column(parse_nested(column(row, outer), outer), inner)


# Messages


def as_messages(
    value: Any, key: str, system_prompt: str | None, suffix: str | None, role: str = "user"
) -> Messages:
    """Return `value`, from the column `key`, as messages. Text becomes a message with `role`."""
    if isinstance(value, str):
        value = _parse_if_messages(value, key)
    if isinstance(value, str):
        value = [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise ValueError(f"column {key} must hold text, or messages with a role and text content")
    messages = [_read_message(written, number, key) for number, written in enumerate(value, 1)]
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        raise ValueError(f"column {key} is empty. Fill it, or delete the row")

    if suffix:
        from_user = [message for message in messages if message["role"] == "user"]
        last = (from_user or messages)[-1]
        last["content"] = f"{last['content']} {suffix}"
    if system_prompt and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def _read_message(written: Any, number: int, key: str) -> dict[str, Any]:
    """Return a copy of a message, so that the row stays as it was."""
    if is_plain(written):
        return dict(written)
    from picoverl.extensions.conversations import messages

    try:
        return messages.in_plain_form(written)
    except ValueError as error:
        raise ValueError(
            f"column {key} must hold text, or messages with a role and text content. "
            f"Message {number} {error}"
        ) from None


def has_plain_prompt(row: Row, key: str) -> bool:
    """Return whether the row's prompt is text, and not messages."""
    return is_text(column(row, key) or column(row, "question"), key)  # as GSM8K calls it


def is_text(value: Any, key: str) -> bool:
    """Return whether the value of the column `key` is text, and not messages stored as text."""
    return isinstance(value, str) and isinstance(_parse_if_messages(value, key), str)


def _parse_if_messages(text: str, key: str) -> Any:
    """Parse text that is a list of messages. Return any other text as it is."""
    if not _MESSAGES_START.match(text):
        return text
    try:
        parsed = parse_nested(text, key)
    except ValueError:
        if re.search(r"['\"]\s*\}\s*\]\s*\S", text):  # words follow: it is a question about a list
            return text
        raise
    if not isinstance(parsed, list):
        return parsed
    return [parse_nested(message, key) for message in parsed]  # each may be JSON text in turn
