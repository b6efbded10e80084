"""Tell a secret by its name, or by its place in a URL. In doubt, a key or a token is a secret."""

import functools
import re
from typing import Any

from picoverl.compose.values import Keys, dotted

# These patterns match a name as lower-case words joined by _, so X-Api-Key is x_api_key.
_ALWAYS = re.compile(
    r"""(^|_)(\w*pass(word|wd|phrase)s?|pwd|secrets?|credentials?|authorization|auth_header|bearer
    |cookies?$|(api|access|auth|private|license)_?(key|token)s?)(_|\d|$)""",
    re.VERBOSE,
)
_USUALLY = re.compile(r"(^|_)(keys?|token|pass|auth)(_?\d+)?$")
_RARELY = re.compile(r"key|token(?!iz)|auth")
# A key that names a column, a token of the vocabulary, or a fact about a secret.
_EXCEPTIONS = re.compile(
    r"""(^|_)(answer|prompt|messages?|question|response|solution|truth|reference|target|label|text
    |input|output|image|video|audio|source|column|field|id|index|sort|group|cache|score|metric
    |result|reward|fn|info|data|json|dict|meta|metadata|teacher|test|tests|code|task|gold|tools
    |thinking)_keys?$
    |(^|_)(pad|[be]os|eot|unk|sep|cls|mask|stop|start|end|begin|open|close|special|think|thinking
    |answer|image|video|audio|yes|no|good|bad|positive|negative|step|first|last|per|max|min
    )_token$
    |_(file|path|dir|env|var|name|url|type|len|length|id)$|(key|token)_header$""",
    re.VERBOSE,
)
_TEACHERS_KEY = re.compile(r"distillation\.teacher_models\.[^.]+\.key")

# These match values. The first is a small number, a short word, or markup such as <|im_end|>.
_NO_KEY = re.compile(r"-?\d{1,6}|(?!.*(secret|pass|key|token))[a-z_]{1,10}|<.*>|\[\w+\]|\W+")
_GENERATED_KEY = re.compile(
    r"sk-\S{8,}|(?=.*[A-Za-z])((?=.*\d)(?=.*[A-Z])|(?=(\D*\d){3}))[\w+=-]{10,}"
)
# As in password=... or "api_key": "...". The label decides whether the value is a secret.
_LABELLED = re.compile(
    r"""(?<![\w-])(?P<label>[\w-]+)(?=["']?\ ?[=:]\ ?["']?(?P<value>[\w+=.~-]{8,}))"""
)
_INTERPOLATION = re.compile(r"\$\{[^{}]*\}")
_IN_TEXT = re.compile(
    r""":/{1,2}[^\s/:]*:(?P<password>[^\s/]+)@
    |https?://(?P<user>[^\s/:@]+)@
    |[?&](?P<name>[\w-]+)=(?P<parameter>[^\s&\#'"]+)
    |\bBearer\ (?P<bearer>[\w.~+/=-]{12,})
    |(?<![\w/.-])(?P<key>sk-(?=[\w-]*[\dA-Z])[\w-]{16,})""",
    re.VERBOSE,
)


def marks_secret(keys: Keys) -> bool:
    """Return whether the name of a value, or of anything that holds it, marks a secret."""
    return not _marks(dotted(keys)).isdisjoint({"always", "usually"})


def is_secret(keys: Keys, value: Any) -> bool:
    """Return whether a value is a secret as a whole."""
    if type(value) not in (str, int) or value == "":
        return False
    marks = _marks(dotted(keys))
    if "always" in marks:
        return True
    if "usually" in marks:
        return not _NO_KEY.fullmatch(str(value))
    return "rarely" in marks and bool(_GENERATED_KEY.fullmatch(str(value)))


def spans_in_text(text: str) -> list[tuple[int, int]]:
    """Return where a text has the password or token of a URL, or a bearer token or API key."""
    text = _INTERPOLATION.sub(lambda match: "$" * len(match[0]), text)  # it may hold a colon
    spans = []
    for match in _IN_TEXT.finditer(text):
        name = match["name"]
        if not name or marks_secret((name,)) or name.lower().endswith(("sig", "signature")):
            spans.append(match.span(match.lastgroup or 0))
    for match in _LABELLED.finditer(text):
        start, end = match.span("value")
        is_new = all(end <= before or start >= after for before, after in spans)
        if is_new and re.search(r"\d", match["value"]) and marks_secret((match["label"],)):
            spans.append((start, end))
    return sorted(spans)


@functools.lru_cache(maxsize=4096)
def _marks(key: str) -> frozenset[str]:
    """Return how often the names in a dotted key stand for a secret: always, usually or rarely."""
    if _TEACHERS_KEY.fullmatch(key):
        return frozenset()
    marks = set()
    for name in key.split("."):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
        is_exception = _EXCEPTIONS.search(words)
        if _ALWAYS.search(words) and not is_exception:
            marks.add("always")
        elif _USUALLY.search(words) and not is_exception:
            marks.add("usually")
        elif _RARELY.search(words) and not words.endswith(("path", "file", "dir", "name", "hash")):
            marks.add("rarely")
    return frozenset(marks)
