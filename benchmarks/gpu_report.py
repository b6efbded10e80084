"""Try this machine's GPUs, and write one file for a bug report: `make gpu-report`.

It runs `doctor`, a profiled step beside its counted time, and the tests of a GPU's own code.
Each part is a process with a time limit, so one that hangs or crashes still leaves a report.
Nothing is downloaded. Without a GPU it runs a tiny model and a few tests.
"""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tyro

from picoverl import distributed, files, processes
from picoverl.errors import exit_on_config_error, printable

ROOT = Path(__file__).parents[1]
SECONDS_TO_END = 15  # after an interrupt, in which pytest prints what it has found so far
# The files that reach a GPU's own code soonest. `doctor` tries vLLM, and `make test-gpu` runs all.
DEVICE_TESTS = ("forward", "shared_keys", "delta_net", "fusing", "models", "rollout")
CUT_OFF = "cut off"
LAST_LINES = 80  # of a part's output

interrupted = threading.Event()  # by Ctrl-C, which a terminal sends to the parts too


class Part(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    seconds: float


class Outcome(NamedTuple):
    title: str
    status: str
    seconds: float
    output: str


def run(part: Part) -> Outcome:
    """Run a part offline. At its time limit, interrupt it, and then kill it."""
    if interrupted.is_set():
        return Outcome(part.title, "not run", 0.0, "")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        command = [sys.executable, *part.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            status = "FAILED" if process.wait(part.seconds) else "ok"
        except subprocess.TimeoutExpired:
            status = CUT_OFF
            process.send_signal(signal.SIGINT)
            try:
                process.wait(SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                processes.end_tree(process.pid)
        if interrupted.is_set():
            status = "interrupted"
        log.seek(0)
        output = "\n".join(log.read().strip().splitlines()[-LAST_LINES:])
    print(f"{status:12}{part.title}", flush=True)
    return Outcome(part.title, status, time.monotonic() - start, output)


def doctor_arguments(gpus: int) -> list[str]:
    if gpus < 2:
        return ["-m", "picoverl", "doctor"]
    return ["-m", "picoverl.cli.torchrun", "--nproc_per_node=gpu", "-m", "picoverl", "doctor"]


def test_arguments(gpus: int) -> list[str]:
    pytest = ["-m", "pytest", "-m", "device and not slow", "-q", "--tb=line", "--no-header"]
    if not gpus:
        return [*pytest, "tests/test_forward.py", "-k", "llama"]
    pytest += [f"tests/test_{name}.py" for name in DEVICE_TESTS]
    if importlib.util.find_spec("xdist"):
        workers = min(len(DEVICE_TESTS), len(os.sched_getaffinity(0)) // 2)  # the models are tiny
        return [*pytest, "-n", str(workers), "--dist", "loadfile"]
    return pytest


def as_markdown(outcomes: list[Outcome], gpus: int) -> str:
    lines = ["# picoverl's GPU report", ""]
    if not gpus:
        lines += ["There is no GPU, so this is a tiny model on a CPU, and a few of the tests.", ""]
    for outcome in outcomes:
        lines.append(f"- {outcome.title}: {outcome.status}, in {outcome.seconds:.0f} s")
    if any(outcome.status == CUT_OFF for outcome in outcomes):
        lines += ["", "To allow more time, run `make gpu-report ARGS='--minutes 30'`."]
    for outcome in outcomes:
        output = printable(outcome.output).replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/")
        lines += ["", f"## {outcome.title}", "", "````", output, "````"]  # doctor's has three
    return "\n".join(lines) + "\n"


def main(output: Path = Path("gpu-report.md"), minutes: float = 9) -> None:
    """Write the report. The exit code is 1 unless every part has passed in time.

    Args:
        output: The file to write.
        minutes: The time for everything. The tests get what the other parts leave of it.
    """
    with files.writing(output):
        output.open("a").close()  # a wrong path fails now, and not at the end
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    processes.end_descendants_at_exit()
    seconds = 60 * minutes
    deadline = time.monotonic() + seconds - SECONDS_TO_END
    gpus = distributed.gpu_count()
    size = "0.5B" if gpus else "tiny"
    step = ["-m", "benchmarks.real_size"] + ([] if gpus else ["--tiny"])
    count = ["-m", "benchmarks.counted_time", size, "--profile"]

    with ThreadPoolExecutor() as background:  # counting takes one CPU core, and no GPU
        counted = background.submit(run, Part("the counted time of an H100", count, 0.45 * seconds))
        doctor = run(Part("doctor", doctor_arguments(gpus), 0.45 * seconds))
        measured = run(Part(f"a measured step of a {size} model", step, 0.3 * seconds))
    tests = run(Part("the device tests", test_arguments(gpus), deadline - time.monotonic()))

    outcomes = [doctor, measured, counted.result(), tests]
    output.write_text(as_markdown(outcomes, gpus), encoding="utf-8")
    print(f"Wrote {output}.")
    if any(outcome.status != "ok" for outcome in outcomes):
        sys.exit(1)


if __name__ == "__main__":
    with exit_on_config_error():
        tyro.cli(main)
