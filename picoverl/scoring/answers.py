"""Finds the final answer in the solution of a maths problem, and compares it by its value."""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

LONGEST = 1000  # characters of an answer's line
_LABEL = re.compile(r"\banswer(?:[*_ ]*[:：]|(?P<prose> is\b:?))", re.IGNORECASE)
_DECORATION = re.compile(r"\*\*|__|(?<!\\)\$|(?<!\\)\\[()\[\]]")
_WORDS_AROUND = re.compile(r"^(?:[A-Za-z]{2,}\s+)+(?=[^a-z=+*/^]|[a-z]\b)|(?:\s+[A-Za-z]{3,})+$")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{4,}")
NUMBER = r"[-−]?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"


def as_number(value: Any) -> Fraction | None:
    """The exact value of 18, 18.0, "018", "$1,234" or "1/2". None if it is no number."""
    text = str(value).strip()
    if isinstance(value, str) and not re.fullmatch(NUMBER, text):
        return None
    try:
        return Fraction(re.sub(r"[$,]", "", text).replace("−", "-"))
    except (ValueError, ZeroDivisionError):
        return None


def _parse(text: str) -> Any:
    from math_verify import parse

    # Its own time limits would turn a slow check into a wrong answer, so they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return parse(text, parsing_timeout=None)


def _whole(expression: str) -> Any:
    """Outside a box, math-verify would read only the first number of 2\\sqrt{3}."""
    return _parse(rf"\boxed{{{expression}}}")


def final(solution: str) -> Any:
    """That of the last "Answer:" line, unless a box comes later. Empty if there is none."""
    labels = list(_LABEL.finditer(solution))
    if not labels or r"\boxed" in solution[labels[-1].end() :]:
        return _parse(solution)
    lines = [label for label in labels if not label["prose"]]
    label = (lines or labels)[-1]
    if r"\boxed" in (solution if label["prose"] else solution[label.end() :]):
        return _parse(solution)  # a box counts for more than a sentence
    rest = _DECORATION.sub("", solution[label.end() :]).strip()
    line = re.split(r"\n|\.\s", rest)[0].strip(" .*`\r")
    expression = _WORDS_AROUND.sub("", line).strip(" ,") if len(line) < LONGEST else ""
    if expression and not (_WORD.search(expression) and " " in expression):
        return _whole(expression)
    return _parse(solution[label.start() :]) or _parse(solution)


def are_equal(truth: Any, answer: Any) -> bool:
    from math_verify import verify

    # Python writes a small float as 1e-05, which LaTeX reads as a product with e.
    label = f"{Decimal(str(truth)):f}" if isinstance(truth, float) else str(truth)
    return bool(verify(_whole(_DECORATION.sub("", label).strip()), answer, timeout_seconds=None))
