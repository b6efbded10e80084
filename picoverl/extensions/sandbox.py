"""Scores programs by their test cases, in a Sandbox Fusion service. Nothing is run locally.

https://github.com/bytedance/SandboxFusion
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Any

from picoverl.extensions.program_cases import Case, cases_in
from picoverl.http_client import is_url
from picoverl.runner import rate_limits
from picoverl.runner.calls import Outcome
from picoverl.runner.threads import Executor
from picoverl.scoring.results import Result, Sample
from picoverl.scoring.sandbox import run_code

if TYPE_CHECKING:
    from config import SandboxConfig
    from data import Batch

KEY = "reward.sandbox_fusion.url"
RunKey = tuple[str, str, int]  # a row's origin, a program, and the number of a test case


def program_in(text: str, truncated: bool) -> str | None:
    """Return the last Python block, or else the first of any kind, unless it was cut off."""
    openers = list(re.finditer(r"```(?:python3?|py)\b", text, re.IGNORECASE))
    opener = openers[-1] if openers else re.search(r"```(?: *[A-Za-z]+ *\r?\n)?", text)
    if not opener:
        return None
    block = text[opener.end() :]
    # A fence in the middle of a line may be in one of the program's strings.
    closer = re.search(r"^ *```", block, re.MULTILINE) or re.search("```", block)
    if closer:
        return block[: closer.start()]
    return None if truncated else block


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
                    wait = rate_limits.seconds_to_wait(errors[0])
                    yield index, Outcome(error=error, timed_out=timed_out, retry_after=wait)
                    continue
                score = sum(run.result() for _, run in runs) / max(1, len(runs))
                parts = {"score": score, "acc": float(score == 1), "unparsable": float(not runs)}
                yield index, Outcome([Result(parts)])

    def _start(self, sample: Sample, threads: Executor) -> list[tuple[RunKey, Future[bool]]]:
        """Start a run for each test case, or none if the response has no program."""
        program = program_in(sample.answer, sample.truncated)
        if not program:
            return []
        runs = []
        for number, case in enumerate(cases_in(sample.ground_truth)):
            key = (sample.origin, program, number)
            run = self.finished.get(key) or threads.submit(self._passes, program, case)
            runs.append((key, run))
        return runs

    def _passes(self, program: str, case: Case) -> bool:
        marker = secrets.token_hex(8)  # a fixed one could be learned, and printed by the program
        code = case.code(program, marker)
        run = run_code(str(self.cfg.url), code, case.stdin, self.cfg.memory_limit_mb, self.timeout)
        if run["status"] != "Finished" or run.get("return_code"):
            return False
        return case.is_passed(run.get("stdout") or "", marker)


def problems(cfg: "SandboxConfig") -> Iterator[str]:
    """Yield a message if the service's address is no URL."""
    if cfg.url and not is_url(cfg.url):
        yield f"{KEY} is {cfg.url!r}. Write one such as http://localhost:8080/run_code."
