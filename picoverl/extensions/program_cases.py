"""A program's test cases, in the forms of APPS, TACO, CodeContests and verl.

A case says which code the sandbox is sent, and judges what that code has printed. Nothing is run
here, and the sandbox never sees an expected output.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any, NamedTuple

TOLERANCE = 1e-6  # for decimals, absolute or relative, as programming contests have it
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")

# Solutions that are a function take the standard library's names for granted.
_IMPORTS = """\
from string import *
from re import *
from datetime import *
from collections import *
from heapq import *
from bisect import *
from copy import *
from math import *
from random import *
from statistics import *
from itertools import *
from functools import *
from operator import *
from io import *
from sys import *
from json import *
from builtins import *
from typing import *
import string, re, datetime, collections, heapq, bisect, copy, math, random, statistics
import itertools, functools, operator, io, sys, json, builtins, typing
sys.setrecursionlimit(100_000)
"""
# The sandbox runs this. It prints the marker last, so a program that exits early does not pass.
_DRIVER = """\
import json, sys, traceback, types
function_name, assertion = {function!r}, {assertion!r}
driver, module = sys.modules["__main__"], types.ModuleType({module_name!r})
sys.modules["__main__"] = sys.modules[module.__name__] = module
if function_name:
    arguments = [json.loads(line) for line in sys.stdin if line.strip()]
    for index, argument in enumerate(arguments):  # JSON has turned integer keys into text
        if isinstance(argument, dict) and all(key.lstrip("-").isdecimal() for key in argument):
            arguments[index] = {{int(key): value for key, value in argument.items()}}
    exec({imports!r}, vars(module))
exec(compile({program!r}, "program", "exec"), vars(module))

module.__name__ = "__main__"
try:
    exec(compile(assertion, "assertion", "exec"), vars(module))
except SystemExit as stop:  # unittest.main() ends so, but the program must not
    files = [frame.filename for frame in traceback.extract_tb(stop.__traceback__)]
    if stop.code or "program" in files:
        raise

value = None
if function_name:
    is_method = hasattr(getattr(module, "Solution", None), function_name)
    value = getattr(module.Solution() if is_method else module, function_name)(*arguments)
sys.stdout.flush()
print({marker!r} + json.dumps(value, default=lambda array: array.tolist()), file=sys.__stdout__)
"""


class Case(NamedTuple):
    stdin: str | None  # for a function, a line of JSON for each argument
    assertion: str  # code that follows the program
    output: str | None = None  # what the program must print, or None if that does not matter
    function: str = ""  # the function to call
    values: tuple[Any, ...] = ()  # it must return one of these, if there are any

    def code(self, program: str, marker: str) -> str:
        """Return the code that tries a program on this case."""
        if not (self.function or self.assertion):
            return program
        return _DRIVER.format(
            function=self.function,
            assertion=self.assertion,
            # Under another name, a demonstration behind `if __name__ == "__main__"` does not run.
            module_name="solution" if self.output is None else "__main__",
            imports=_IMPORTS,
            program=program,
            marker=marker,
        )

    def is_passed(self, printed: str, marker: str) -> bool:
        """Return whether the program has passed, given that `code` has ended without an error."""
        if self.function or self.assertion:
            printed, _, result = printed.partition(marker)
            try:
                value = json.loads(result.partition("\n")[0])
            except (ValueError, RecursionError):
                return False
            if self.values and not any(_is_same_value(value, right) for right in self.values):
                return False
        return self.output is None or _is_same_output(printed, self.output)


# Reading the cases


def cases_in(truth: Any) -> list[Case]:
    """Return the test cases in a row's ground truth. Raise ValueError if it has none."""
    tests = json.loads(truth) if isinstance(truth, str) else truth
    if not isinstance(tests, dict):
        raise ValueError("it is no object with inputs and outputs")
    assertions = tests.get("assert_case") or []
    inputs = tests.get("inputs") or [""] * len(assertions)
    outputs = tests.get("outputs") or [None] * len(assertions)
    function = tests.get("fn_name") if tests.get("outputs") else None
    assertions = assertions or [""] * len(inputs)
    for values in (inputs, outputs, assertions):
        if not isinstance(values, list) or not values or len(values) != len(inputs):
            raise ValueError("its inputs, outputs and any assert_case must be lists of one length")
    if not all(isinstance(assertion, str) for assertion in assertions):
        raise ValueError("each assert_case must be code")

    cases = []
    if function:
        all_values = _right_values(inputs, outputs)
        for given, right, assertion in zip(inputs, all_values, assertions, strict=True):
            cases.append(Case(_as_arguments(given), assertion, function=function, values=right))
    else:
        for given, output, assertion in zip(inputs, outputs, assertions, strict=True):
            if output is None and not assertion.strip():
                raise ValueError("without fn_name or assert_case, each output must be given")
            cases.append(Case(_as_stream(given), assertion, _as_stream(output)))
    return cases


def _as_stream(value: Any) -> str | None:
    """Return the text of stdin or stdout, which a data set may give as a list of lines."""
    if value is None:
        return None
    lines = value if isinstance(value, list) else [value]
    if any(isinstance(line, list | dict) for line in lines):
        raise ValueError("without fn_name, each input and output must be text or a list of lines")
    return "\n".join(map(str, lines))


def _as_arguments(given: Any) -> str:
    """Return a line of JSON for each argument. They are given so, or as a list."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
    if not isinstance(given, list):
        raise ValueError("with fn_name, each input must be a list of arguments, or lines of JSON")
    return "\n".join(map(json.dumps, given))


def _right_values(inputs: list[Any], outputs: list[Any]) -> list[tuple[Any, ...]]:
    """Return for each case the values that its output may stand for."""
    readings = []
    for given, output in zip(inputs, outputs, strict=True):
        values = [output]
        if isinstance(given, str) and isinstance(output, str):  # it is JSON, or else a bare string
            values = [output.rstrip("\r\n")]
            with suppress(ValueError):
                values.append(json.loads(output))
        readings.append(values)
    # APPS and TACO put each output of some problems in a list of its own, and do not say which.
    if all(isinstance(values[-1], list) and len(values[-1]) == 1 for values in readings):
        for values in readings:
            values.append(values[-1][0])
    return list(map(tuple, readings))


# Judging a result


def _is_same_output(printed: str, expected: str) -> bool:
    """Compare word by word. White space at the end of a line, or around the text, is ignored."""
    printed_words, expected_words = _words(printed), _words(expected)
    if len(printed_words) != len(expected_words):
        return False
    return all(map(_is_same_word, printed_words, expected_words))


def _words(text: str) -> list[str]:
    """Split a text into its words and the white space between them."""
    lines = [line.rstrip() for line in text.strip().splitlines()]
    return re.split(r"(\s+)", "\n".join(lines))


def _is_same_word(printed: str, expected: str) -> bool:
    if printed != expected and _DECIMAL.fullmatch(expected):
        with suppress(ValueError):
            return _is_same_value(float(printed), float(expected))
    return printed == expected


def _is_same_value(value: Any, expected: Any) -> bool:
    match value, expected:
        case int() | float(), float():
            with suppress(OverflowError):
                return math.isclose(value, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
        case list(), list() if len(value) == len(expected):
            return all(map(_is_same_value, value, expected))
        case dict(), dict() if value.keys() == expected.keys():
            return all(_is_same_value(value[key], expected[key]) for key in value)
    return bool(value == expected)
