"""Scores programs by their test cases, in a Sandbox Fusion service. Nothing is run locally.

https://github.com/bytedance/SandboxFusion
"""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from picoverl.http_client import is_url
from picoverl.runner.calls import Outcome
from picoverl.runner.threads import Executor
from picoverl.scoring.results import Result, Sample
from picoverl.scoring.sandbox import run_code

if TYPE_CHECKING:
    from config import SandboxConfig
    from data import Batch

KEY = "reward.sandbox_fusion.url"
MAX_CASES = 10  # as in verl
RunKey = tuple[str, str]  # a program, and its test case as text

# These two surround a program whose cases call a function. Solutions in these data sets take the
# standard library's names for granted.
_PROLOGUE = """\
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
"""
_EPILOGUE = """
if __name__ == "__main__":
    import json, sys
    _name, _lines = {name!r}, sys.stdin.read().splitlines()
    _function = globals().get(_name)
    if "Solution" in globals() and hasattr(Solution, _name):
        _function = getattr(Solution(), _name)
    _value = _function(*[json.loads(_line) for _line in _lines if _line.strip()])
    _is_json = _value is None or isinstance(_value, (dict, list, tuple, bool))
    print(json.dumps(_value) if _is_json else _value)
"""


class Case(NamedTuple):
    stdin: Any
    expected: Any  # the output, or None if it is enough to end without an error
    assertion: str  # code that follows the program
    function: str | None  # the function to call, with a line of stdin for each argument


def cases_in(truth: Any) -> list[Case]:
    """Return the test cases in a row's ground truth. Raise ValueError if it has none."""
    tests = json.loads(truth) if isinstance(truth, str) else truth
    if not isinstance(tests, dict):
        raise ValueError("it is no object with inputs and outputs")
    assertions = tests.get("assert_case") or []
    inputs = tests.get("inputs", [""] * len(assertions))
    outputs = tests.get("outputs", [None] * len(assertions))
    assertions = assertions or [""] * len(inputs or ())
    for values in (inputs, outputs, assertions):
        if not isinstance(values, list) or not values or len(values) != len(inputs):
            raise ValueError("its inputs, outputs and any assert_case must be lists of one length")

    cases = []
    for stdin, expected, assertion in zip(inputs[:MAX_CASES], outputs, assertions, strict=False):
        cases.append(Case(stdin, expected, assertion, tests.get("fn_name")))
    return cases


def program_in(text: str) -> str | None:
    """Return the last Python block, or else the first block of any kind."""
    if "```python" in text:
        return text.rpartition("```python")[2].partition("```")[0]
    if "```" not in text:
        return None
    block = text.split("```")[1]
    return re.sub(r"\A *[A-Za-z]+ *\r?\n", "", block)  # without the language's name


class Sandbox:
    sources = ("codecontests", "apps", "codeforces", "taco")  # the data sources that it scores

    def __init__(self, cfg: "SandboxConfig", timeout: float) -> None:
        self.cfg = cfg
        self.timeout = timeout
        # The runs that the service did finish for samples that failed, which a retry reuses.
        self.finished: dict[RunKey, Future[bool]] = {}

    def check(self, truth: Any) -> None:
        """Raise ValueError for a ground truth that holds no test cases."""
        cases_in(truth)

    def rows_in(self, batch: "Batch") -> list[int]:
        """Return the rows that ask for a program."""
        sources = [prompt.data_source for prompt in batch.prompts]
        return [row for row, source in enumerate(sources) if source in self.sources]

    def outcomes(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Outcome]]:
        """Yield each sample's index and outcome. Its score is the share of cases that it passes."""
        with closing(Executor(self.cfg.max_concurrent)) as threads:
            runs_by_sample = [self._start(sample, threads) for sample in samples]
            self.finished = {}
            for index, runs in enumerate(runs_by_sample):
                errors = [error for _, run in runs if (error := run.exception())]
                if errors:
                    self.finished |= {key: run for key, run in runs if not run.exception()}
                    timed_out = all(isinstance(error, TimeoutError) for error in errors)
                    error = RuntimeError(f"{KEY}: {errors[0]}")
                    yield index, Outcome(error=error, timed_out=timed_out)
                    continue
                score = sum(run.result() for _, run in runs) / max(1, len(runs))
                parts = {"score": score, "acc": float(score == 1), "unparsable": float(not runs)}
                yield index, Outcome([Result(parts)])

    def _start(self, sample: Sample, threads: Executor) -> list[tuple[RunKey, Future[bool]]]:
        """Start a run for each test case, or none if the response has no program."""
        program = program_in(sample.answer)
        if not program:
            return []
        runs = []
        for case in cases_in(sample.ground_truth):
            key = (program, repr(case))
            run = self.finished.get(key) or threads.submit(self._passes, program, case)
            runs.append((key, run))
        return runs

    def _passes(self, program: str, case: Case) -> bool:
        code = f"{program}\n\n{case.assertion}"
        if case.function:
            code = _PROLOGUE + code + _EPILOGUE.format(name=case.function)
        stdin = None if case.stdin is None else str(case.stdin)
        run = run_code(str(self.cfg.url), code, stdin, self.cfg.memory_limit_mb, self.timeout)
        if run["status"] != "Finished" or run.get("return_code"):
            return False
        printed = (run.get("stdout") or "").rstrip("\n")
        return case.expected is None or printed == str(case.expected).rstrip("\n")


def problems(cfg: "SandboxConfig") -> Iterator[str]:
    """Yield a message if the service's address is no URL."""
    if cfg.url and not is_url(cfg.url):
        yield f"{KEY} is {cfg.url!r}. Write one such as http://localhost:8080/run_code."
