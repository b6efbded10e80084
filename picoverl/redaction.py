"""Keep secrets out of free text: messages, tracebacks, and whatever users' code returns.

Loading the settings registers the values to hide: see settings/secrets.py.
"""

import json
import re
from typing import Any
from urllib.parse import quote, unquote

SHORTEST = 6  # a shorter value turns up by chance, and hiding it would garble the text
UNMISTAKABLE = 16  # a value this long is hidden even in the middle of a word

# A word or a number also occurs in texts that do not quote it.
COMMONPLACE = re.compile(r".{0,7}|[A-Za-z]{0,12}|[-+\d.eE]+")

_stand_ins: dict[str, str] = {}  # by the text that each replaces


def register(value: str, stand_in: str) -> None:
    """Have `redact` replace this value from now on, also where it is escaped or cut into lines."""
    value = value.strip()
    spellings = [value, value.rstrip("/"), repr(value)[1:-1], json.dumps(value)[1:-1]]
    spellings += [quote(value, safe="", errors="replace"), unquote(value)]
    spellings += [line for line in value.splitlines() if len(line) >= UNMISTAKABLE]
    for spelling in spellings:
        if len(spelling) >= SHORTEST:
            _stand_ins.setdefault(spelling, stand_in)


def redact(value: Any, is_data: bool = False) -> Any:
    """Return a text, or nested lists and dicts of them, with a stand-in for each secret.

    In a prompt or a response, which `is_data`, a secret that is a mere word or number stays.
    """
    if not _stand_ins:
        return value
    if isinstance(value, dict):
        return {redact(key, is_data): redact(item, is_data) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item, is_data) for item in value]
    if not isinstance(value, str):
        return value
    found = sorted((text for text in list(_stand_ins) if text in value), key=len, reverse=True)
    if is_data:
        found = [text for text in found if not COMMONPLACE.fullmatch(text)]
    if not found:
        return value
    return re.sub("|".join(map(_pattern, found)), lambda match: _stand_ins[match[0]], value)


def _pattern(text: str) -> str:
    if len(text) >= UNMISTAKABLE:
        return re.escape(text)
    return rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"  # no letter or digit on either side
