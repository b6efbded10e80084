"""A client for the Sandbox Fusion service: https://github.com/bytedance/SandboxFusion

Users' tools and scorers may call it. picoverl/extensions/sandbox.py scores programs with it.
"""

import json
import time
from contextlib import closing
from typing import Any

from picoverl.http_client import request_json
from picoverl.runner.threads import Executor

SECONDS_TO_RUN = 10


def run_code(
    url: str, code: str, stdin: str | None = None, memory_mb: int = 1024, timeout: float = 60
) -> dict[str, Any]:
    """Run Python in the service, and return its `status`, `return_code`, `stdout` and `stderr`.

    A program that fails or runs out of time is a result. A service that fails raises an exception,
    which is a TimeoutError if it does not answer.
    """
    # The service must have time to report a program that never ends.
    seconds_to_run = min(SECONDS_TO_RUN, timeout)
    timeout = max(timeout, seconds_to_run + 1)
    body: dict[str, Any] = {
        "code": code,
        "stdin": stdin,
        "language": "python",
        "memory_limit_MB": memory_mb,
        "compile_timeout": SECONDS_TO_RUN,
        "run_timeout": seconds_to_run,
        "files": {},
        "fetch_files": [],
    }
    reply = _request(url, body, timeout) or {}
    run = dict(reply.get("run_result") or {})
    has_finished = run.get("status") == "Finished"
    if reply.get("status") == "Success" and has_finished:
        return run
    if reply.get("status") == "Failed":
        has_crashed = has_finished and run.get("return_code")
        if has_crashed or run.get("status") == "TimeLimitExceeded":
            return run
    raise RuntimeError(f"The sandbox did not run the program: {json.dumps(reply)[:300]}")


def _request(url: str, body: dict[str, Any], timeout: float) -> Any:
    deadline = time.monotonic() + timeout
    # The client's limit is for each read, so it would wait for ever on a reply that trickles.
    with closing(Executor(1)) as thread:
        try:
            return thread.submit(request_json, url, body, timeout).result(timeout + 1)
        except OSError:
            if time.monotonic() < deadline:
                raise
    raise TimeoutError(f"The sandbox gave no answer within {timeout:g} s.")
