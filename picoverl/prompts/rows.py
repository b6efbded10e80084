"""Looks into a row as users write them: its columns, and its prompt as messages."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from picoverl.errors import did_you_mean
from picoverl.prompts.tables import plain
from picoverl.prompts.tokens import Messages

Row = dict[str, Any]

MAX_SPELT_CHARACTERS = 2**23
_MESSAGES = re.compile(  # how a list of them starts, in JSON or in Python
    r"""\s*\[\s*['"]?\{\s*(?:\\?['"]\w+\\?['"]: ?(?:null|None), ?)*"""
    r"""\\?['"](?:role|content|from)\\?['"]\s*:"""
)
# A quoted text, which must stay as it is, or else what NumPy writes and Python does not.
_NUMPY = re.compile(
    r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|"""
    r"(?P<gap>\}\s+(?=\{))|(?P<call>\barray|\bnp\.\w+(?=\()|,\s*dtype=[\w'<]+)|(?P<nan>\bnan\b)"
)


def parse_nested(value: Any, key: str) -> Any:
    """A nested column that was stored as text: as JSON, or as pandas writes one to a CSV file."""
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value):
        return value
    with suppress(ValueError, RecursionError):
        return plain(json.loads(value))

    def as_python(match: re.Match[str]) -> str:
        return {"gap": "}, ", "call": "", "nan": "None"}.get(match.lastgroup or "", match[0])

    errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with suppress(*errors), warnings.catch_warnings(action="ignore"):
        if len(value) <= MAX_SPELT_CHARACTERS:
            return plain(ast.literal_eval(_NUMPY.sub(as_python, value.strip())))  # it runs nothing
    raise ValueError(
        f"column {key} spells a list or an object that cannot be read. Save it as JSON"
    )


def column(row: Any, key: str) -> Any:
    """A dot reaches into a nested column. Case counts only where two columns differ by it."""
    if not isinstance(row, dict):
        return None
    if key in row:
        return row[key]
    alike = [value for name, value in row.items() if name.lower() == key.lower()]
    if len(alike) == 1:
        return alike[0]
    outer, _, inner = key.partition(".")
    return column(parse_nested(column(row, outer), outer), inner) if inner else None


def _spelt_messages(text: str, key: str) -> Any:
    """The messages that a text spells. Any other text stays, also a question about messages."""
    if not _MESSAGES.match(text):
        return text
    try:
        found = parse_nested(text, key)
    except ValueError:
        if re.search(r"['\"]\s*\}\s*\]\s*\S", text):  # words follow the list
            return text
        raise
    return [parse_nested(each, key) for each in found] if isinstance(found, list) else found


def has_plain_prompt(row: dict[str, Any], key: str) -> bool:
    """Whether its prompt is text, and not messages. GSM8K has its own name for that column."""
    value = column(row, key) or column(row, "question")
    return isinstance(value, str) and isinstance(_spelt_messages(value, key), str)


def as_conversation(row: dict[str, Any], key: str, system_prompt: str | None) -> Messages:
    """To learn from as it stands."""
    if column(row, key) is None:
        hint = did_you_mean(key, row)
        raise ValueError(f"column {key}, which data.messages_key names, is missing or null.{hint}")
    messages = as_messages(column(row, key), key, system_prompt, None)
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError(f"column {key} has no assistant message, and so nothing to learn from")
    return messages


def _with_text(message: Any) -> Any:
    """Content in parts becomes text, with a tag such as <image> for each item of media."""
    parts = message.get("content") if isinstance(message, dict) else None
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        return message
    tags = {kind: f"<{kind}>" for kind in ("image", "video", "audio")}
    texts = [
        x.get("text") if x.get("type") == "text" else tags.get(str(x.get("type"))) for x in parts
    ]
    is_text = all(isinstance(text, str) for text in texts)
    return message | {"content": "".join(map(str, texts))} if is_text else message


def as_messages(value: Any, key: str, system_prompt: str | None, suffix: str | None) -> Messages:
    """`value`, from the column `key`, is text or messages."""
    value = _spelt_messages(value, key) if isinstance(value, str) else value
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    messages = list(map(_with_text, messages)) if isinstance(messages, list) else messages
    if not isinstance(messages, list) or not all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content", "" if "tool_calls" in message else None), str)
        for message in messages
    ):
        raise ValueError(f"column {key} must hold text, or messages with a role and text content")
    if not any(message.get("content", "").strip() for message in messages):
        raise ValueError(f"column {key} is empty. Fill it, or delete the row")
    messages = [dict(message) for message in messages]
    if suffix:
        from_user = [message for message in messages if message["role"] == "user"]
        (from_user or messages)[-1]["content"] += f" {suffix}"
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages
