"""Scores programs by their test cases, in a Sandbox Fusion service. Nothing is run here.

https://github.com/bytedance/SandboxFusion
"""

from __future__ import annotations

import json
import re
import urllib.request
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple, Protocol

from picoverl.scoring.results import Result
from picoverl.scoring.samples import Sample
from picoverl.user_code import Outcome
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import SandboxConfig

SOURCES = ("codecontests", "apps", "codeforces", "taco")
MOST_CASES = 10
SECONDS_TO_RUN = 10
# Solutions in these data sets take the standard library for granted.
_LIBRARIES = """string re datetime collections heapq bisect copy math random statistics itertools
    functools operator io sys json builtins typing"""
_IMPORTS = "".join(f"from {name} import *\n" for name in _LIBRARIES.split())
_IMPORTS += f"import {', '.join(_LIBRARIES.split())}\n"
_CALLER = """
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
    expected: Any  # None if ending without an error is enough
    assertion: str
    function: str | None


def cases_in(truth: Any) -> list[Case]:
    """Raises ValueError for an answer that holds none."""
    tests = json.loads(truth) if isinstance(truth, str) else truth
    if not isinstance(tests, dict):
        raise ValueError("it is no object with inputs and outputs")
    assertions = tests.get("assert_case") or []
    inputs = tests.get("inputs", [""] * len(assertions))
    outputs = tests.get("outputs", [None] * len(assertions))
    lists = [inputs, outputs, assertions or [""] * len(inputs or ())]
    if not all(isinstance(each, list) and 0 < len(each) == len(inputs) for each in lists):
        raise ValueError("its inputs, outputs and any assert_case must be lists of one length")
    cases = [Case._make([*each, tests.get("fn_name")]) for each in zip(*lists, strict=True)]
    return cases[:MOST_CASES]


def program_in(text: str) -> str | None:
    """The last Python block, or else the first block of any kind."""
    if "```python" in text:
        return text.rpartition("```python")[2].partition("```")[0]
    blocks = text.split("```")[1:2]
    return re.sub(r"\A *[A-Za-z]+ *\r?\n", "", blocks[0]) if blocks else None


def run_code(
    url: str, code: str, stdin: str | None = None, memory_mb: int = 1024, timeout: float = 60
) -> dict[str, Any]:
    """Gives `status`, `return_code`, `stdout` and `stderr`. Raises if the service fails."""
    body = {"code": code, "stdin": stdin, "language": "python", "memory_limit_MB": memory_mb}
    body |= {"compile_timeout": SECONDS_TO_RUN, "run_timeout": SECONDS_TO_RUN}
    content = json.dumps({**body, "files": {}, "fetch_files": []}).encode()
    request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=timeout) as reply:
        answer = json.load(reply)
    run = dict(answer.get("run_result") or {})
    is_finished = run.get("status") == "Finished"
    has_failed = run.get("status") == "TimeLimitExceeded" or (
        is_finished and run.get("return_code")
    )
    if not {"Success": is_finished, "Failed": has_failed}.get(answer.get("status")):
        raise RuntimeError(f"The sandbox did not run the program: {json.dumps(answer)[:300]}")
    return run


class Sandbox:
    def __init__(self, cfg: SandboxConfig, timeout: float) -> None:
        self.cfg, self.timeout = cfg, timeout

    def outcomes(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Outcome]]:
        """Each sample's score is the share of its cases that its program passes."""
        with ThreadPool(self.cfg.max_concurrent) as threads:
            started = [
                [threads.apply_async(self._passes, (code, x)) for x in cases_in(each.ground_truth)]
                if (code := program_in(each.answer))
                else []
                for each in samples
            ]
            for index, cases in enumerate(started):
                try:
                    score = sum(case.get() for case in cases) / max(1, len(cases))
                except Exception as error:
                    for case in cases:
                        case.wait()
                    yield index, Outcome(error=RuntimeError(f"reward.sandbox_fusion.url: {error}"))
                    continue
                parts = {"score": score, "acc": float(score == 1), "unparsable": float(not cases)}
                yield index, Outcome([Result(parts)])

    def _passes(self, program: str, case: Case) -> bool:
        code = f"{program}\n\n{case.assertion}"
        code = _IMPORTS + code + _CALLER.format(name=case.function) if case.function else code
        stdin = None if case.stdin is None else str(case.stdin)
        run = run_code(str(self.cfg.url), code, stdin, self.cfg.memory_limit_mb, self.timeout)
        if run["status"] != "Finished" or run.get("return_code"):
            return False
        printed = (run.get("stdout") or "").rstrip("\n")
        return case.expected is None or printed == str(case.expected).rstrip("\n")
