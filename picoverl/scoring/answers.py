"""Finds the final answer in the solution of a maths problem, and compares it by its value."""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

NUMBER = r"[-−]?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?"
MAX_LINE_LENGTH = 1000  # a longer line is not read as one expression
# "Answer:", or in a sentence "the answer is".
_LABEL = re.compile(r"\banswer(?:[*_ ]*[:：]|(?P<in_sentence> is\b:?))", re.IGNORECASE)
_E_NOTATION = re.compile(r"(?<![\w.^])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}(?!\w|\.\d)")  # as 3e-7
_MARKUP = re.compile(r"\*\*|__|(?<!\\)\$|(?<!\\)\\[()\[\]]")  # bold type, and maths delimiters
_WORDS_AROUND = re.compile(r"^(?:[A-Za-z]{2,}\s+)+(?=[^a-z=+*/^]|[a-z]\b)|(?:\s+[A-Za-z]{3,})+$")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{4,}")  # but not a LaTeX command or its argument


def as_number(value: Any) -> Fraction | None:
    """Return the exact value of 18, 18.0, "018", "$1,234" or "1/2", or None for a non-number."""
    text = str(value).strip()
    if isinstance(value, str) and not re.fullmatch(NUMBER, text):
        return None
    try:
        return Fraction(re.sub(r"[$,]", "", text).replace("−", "-"))
    except (ValueError, ZeroDivisionError):
        return None


def final_answer(solution: str) -> Any:
    """Return the final answer as math-verify parses it, or an empty list if there is none.

    The last "Answer:" line counts, unless a box comes after it. Without such a line, any box
    counts for more than "the answer is".
    """
    labels = list(_LABEL.finditer(solution))
    if not labels:
        return _parse(solution)
    line_labels = [label for label in labels if not label["in_sentence"]]
    if line_labels:
        label = line_labels[-1]
        has_box = r"\boxed" in solution[label.end() :]
    else:
        label = labels[-1]
        has_box = r"\boxed" in solution
    if has_box:
        return _parse(solution)

    expression = _leading_expression(solution[label.end() :])
    if expression:
        return _parse_expression(expression)
    return _parse(solution[label.start() :]) or _parse(solution)


def up_to_stated_answer(solution: str) -> str:
    """Return the text up to the end of its last closed box or finished "Answer:" line, or ""."""
    end = last_box(solution).stop
    finished_lines = solution[: solution.rfind("\n") + 1]
    for label in _LABEL.finditer(finished_lines, end):
        if not label["in_sentence"] and _leading_expression(finished_lines[label.end() :]):
            end = len(finished_lines)
            break
    return solution[:end]


def last_box(solution: str) -> slice:
    """Return where the last \\boxed{...} stands that is closed. The slice is empty if none is."""
    found = slice(0, 0)
    opened: list[re.Match[str]] = []
    for brace in re.finditer(r"\\boxed\s*\{|\\[\\{}]|[{}]", solution):
        if brace[0] == "}" and opened:
            opener = opened.pop()
            if opener[0] != "{":
                found = slice(opener.start(), brace.end())
        elif brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace)
    return found


def _leading_expression(text: str) -> str:
    """Return the expression in the text's first line or sentence, or "" if that is prose."""
    text = _MARKUP.sub("", text).strip()
    line = re.split(r"\n|\.\s", text)[0].strip(" .*`\r")
    if len(line) >= MAX_LINE_LENGTH:
        return ""
    expression = _WORDS_AROUND.sub("", line).strip(" ,")
    if _WORD.search(expression) and " " in expression:
        return ""
    return expression


def are_equal(truth: Any, answer: Any) -> bool:
    """Return whether a `final_answer` is equivalent to the ground truth."""
    from picoverl.scoring import precision

    expected = _parse_expression(_MARKUP.sub("", str(truth)).strip())
    return precision.verify(expected, answer)


def _parse_expression(expression: str) -> Any:
    # Outside a box, math-verify would read only the first number of 2\sqrt{3}.
    return _parse(rf"\boxed{{{expression}}}")


def _parse(text: str) -> Any:
    from math_verify import parse

    # Its own time limits would turn a slow check into a wrong answer, so they are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    in_decimals = _E_NOTATION.sub(lambda number: f"{Decimal(number[0]):f}", text)
    readings = parse(in_decimals, parsing_timeout=None)
    if in_decimals != text and r"\boxed" in text:  # in LaTeX, 2e-1 may also be twice e, less 1
        readings = readings + parse(text, parsing_timeout=None)
    return readings
