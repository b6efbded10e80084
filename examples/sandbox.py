"""A tool that runs Python in a Sandbox Fusion service, and never on the trainer's machine.

SANDBOX_URL=http://localhost:8080/run_code torchrun train_ppo.py ... \\
    rollout.multi_turn.enable=true rollout.multi_turn.function_tool_path=examples/sandbox.py
"""

import os

from picoverl.scoring.sandbox import run_code
from picoverl.tools import BrokenToolError

_URL = os.environ["SANDBOX_URL"]


def python(code: str) -> str:
    """Run Python code, and return what it prints.

    Args:
        code: The program.
    """
    try:
        run = run_code(_URL, code, timeout=20)  # it must give up before multi_turn.timeout
    except (OSError, RuntimeError) as error:  # the service has failed, and not the program
        raise BrokenToolError(error) from error
    if run["status"] != "Finished":
        return "Error: the program ran out of time."
    return (run.get("stdout") or "") + (run.get("stderr") or "")
