r"""Read the backslashes in an argument as its user meant them, or refuse it.

A shell passes `\n` on as two characters, and Hydra's grammar leaves it so. In a text that a model
reads or writes, it means a line break, unless it begins a LaTeX command such as `\neq`.
"""

import json
import re
from typing import Any

from picoverl.compose.values import Bare
from picoverl.errors import ConfigError

# A regular expression, a template or a path in any other setting has its own use for backslashes.
_MODEL_TEXT = re.compile(
    r"(^|\.)(rollout\.stop|data\.(system_prompt|prompt_suffix|apply_chat_template_kwargs))(\.|$)"
    r"(?!chat_template)"
)
_ESCAPE = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+|\\[nrt][A-Za-z]*")
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
_LATEX = re.compile(
    r"""n(e|eq|eg|u|i|ot|otin|otag|abla|atural|mid|cong|sim|parallel|exists|orm|onumber|oindent
    |olimits|ormalsize|ew(line|page|command)|[ew]arrow|(less|gtr|leq|geq)(slant)?|su[bp]seteq
    |[LlRr](eft|ight|eftright)arrow|[Vv][Dd]ash)
    |t(an|anh|au|heta|imes|o|op|t|ag|ilde|iny|itle|frac|binom|ext\w*|riangle\w*|here(fore)?
    |hinspace|hicksim|wohead\w+|oprule|ikz\w*)
    |r[a-z]\w*|rVert""",
    re.VERBOSE,
)


def refuse_lost_backslashes(value: Any, key: str, where: str) -> None:
    r"""Raise if Hydra's grammar has dropped a backslash that LaTeX may need, as in `\(x\)`."""
    if not _MODEL_TEXT.search(key) and "reward_kwargs" not in key:
        return
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            refuse_lost_backslashes(item, key, where)
    is_changed = isinstance(value, Bare) and value.value != value.text
    if is_changed and re.search(r"\\[\\()\[\]{}]", value.text):
        raise ConfigError(
            f"{where}: Hydra's grammar would drop backslashes here. Put the text in quotes "
            """that the shell passes on, as in "key='text'", and it is taken as it stands."""
        )


def with_escapes_read(value: Any, key: str, argument: str) -> Any:
    r"""Return an argument's value with `\n`, `\t`, `\r` and `\uXXXX` read, in a model's text."""
    if isinstance(value, dict):
        return {
            name: with_escapes_read(item, f"{key}.{name}", argument) for name, item in value.items()
        }
    if isinstance(value, list):
        return [with_escapes_read(item, key, argument) for item in value]
    text = value.value if isinstance(value, Bare) else value
    if not isinstance(text, str) or "\\" not in text or not _MODEL_TEXT.search(key):
        return value
    is_in_double_quotes = '"' + text.replace('"', '\\"') + '"' in argument
    return _ESCAPE.sub(lambda match: _meaning(match[0], key, is_in_double_quotes), text)


def _meaning(escape: str, key: str, is_in_double_quotes: bool) -> str:
    if escape == "\\\\":  # one backslash in JSON, and the end of a row in LaTeX
        return "\\" if is_in_double_quotes else escape
    if escape.startswith("\\u"):
        return str(json.loads(f'"{escape}"'))
    if _LATEX.fullmatch(escape[1:]):
        return escape
    letter, word = escape[1], escape[2:]
    if word[:1].islower() and "rollout.stop" not in key:  # a stop string often begins a line
        raise ConfigError(
            f"{key}: {escape} may be a LaTeX command, or else \\{letter} and {word!r}. For the "
            f"first, write '\"\\{escape}\"', with both kinds of quotes. For the second, have the "
            f"shell make the character, as in $'{escape}'."
        )
    return _CONTROL_CHARACTERS[letter] + word
