"""Tell a secret by its name, or by its place in a URL. In doubt, a key or a token is a secret."""

import functools
import re
from typing import Any

from picoverl.compose.values import Keys, dotted

# These patterns match a name as lower-case words joined by _, so X-Api-Key is x_api_key.
_ALWAYS = re.compile(
    r"""(^|_)(\w*pass(word|wd|phrase)s?|pass$|pwd|secrets?|credentials?|authorization|auth$|bearer
    |cookies?$|(api|access|auth|private|license)_?(key|token)s?)(_|\d|$)""",
    re.VERBOSE,
)
_USUALLY = re.compile(r"(^|_)(keys?|token)(_?\d+)?$")
# A key that names a column, a token of the vocabulary, or a fact about a secret.
_NEVER = re.compile(
    r"""(^|_)(answer|prompt|messages?|question|response|solution|truth|reference|target|label|text
    |input|output|image|video|audio|source|column|field|id|index|sort|group|cache|score|metric
    |result|reward|fn|info|data|json|dict|meta|metadata|teacher|test|tests|code|task|gold)_keys?$
    |(^|_)(pad|[be]os|eot|unk|sep|cls|mask|stop|start|end|begin|open|close|special|think|thinking
    |answer|image|video|audio|yes|no|good|bad|positive|negative|step|first|last|per|max|min
    )_token$
    |_(file|path|dir|env|var|name|url|header|type|len|length|id)$""",
    re.VERBOSE,
)
_TEACHERS_KEY = re.compile(r"distillation\.teacher_models\.[^.]+\.key")

_INTERPOLATION = re.compile(r"\$\{[^{}]*\}")
_IN_TEXT = re.compile(
    r"""://[^\s/:]*:(?P<password>[^\s/]+)@
    |https?://(?P<user>[^\s/:@]+)@
    |[?&](?P<name>[\w-]+)=(?P<parameter>[^\s&\#'"]+)
    |\bBearer\ (?P<bearer>[\w.~+/=-]{12,})""",
    re.VERBOSE,
)


def marks_secret(keys: Keys) -> bool:
    """Return whether the name of a value, or of anything that holds it, marks a secret."""
    return bool(_marks(dotted(keys)))


def is_secret(keys: Keys, value: Any) -> bool:
    """Return whether a value is a secret as a whole."""
    marks = _marks(dotted(keys))
    if not marks or type(value) not in (str, int) or value == "":
        return False
    # A key or a token is no small number, and no piece of markup such as <|im_end|>.
    return _ALWAYS in marks or not re.fullmatch(r"-?\d{1,6}|<.*>|\[\w+\]|\W+", str(value))


def spans_in_text(text: str) -> list[tuple[int, int]]:
    """Return where a text has the password or token of a URL, or a bearer token."""
    text = _INTERPOLATION.sub(lambda match: "$" * len(match[0]), text)  # it may hold a colon
    spans = []
    for match in _IN_TEXT.finditer(text):
        name = match["name"]
        if not name or marks_secret((name,)) or name.lower().endswith(("sig", "signature")):
            spans.append(match.span(match.lastgroup or 0))
    return spans


@functools.lru_cache(maxsize=4096)
def _marks(key: str) -> list[re.Pattern[str]]:
    """Return the patterns that the names in a dotted key match."""
    if _TEACHERS_KEY.fullmatch(key):
        return []
    marks = []
    for name in key.split("."):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
        if _ALWAYS.search(words) and not _NEVER.search(words):
            marks.append(_ALWAYS)
        elif _USUALLY.search(words) and not _NEVER.search(words):
            marks.append(_USUALLY)
    return marks
