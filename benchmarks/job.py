"""The job that both sides of a comparison run. A side is a process that takes a step when told to.

This file is imported in TRL's environment too, so it uses nothing of picoverl's.
"""

import json
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

REPORT = "step report: "


@dataclass(frozen=True)
class Job:
    model: str
    prompts: list[str]  # the same at every step
    lengths: list[int]  # of a group's responses, forced so that both sides do the same work
    dtype: str = "float32"
    kl: bool = False
    vllm: bool = False
    image: str = ""  # a file that goes before each prompt, as one tile
    # For picoverl alone
    settings: list[str] = field(default_factory=list)
    without: str = ""  # a technique to turn off

    @staticmethod
    def from_command_line() -> "Job":
        return Job(**json.loads(Path(sys.argv[1]).read_text()))


def compute_score(solution_str: str, **_: Any) -> float:
    """Return a score that varies inside every group, so that no sample can be skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32


def wait_for_turn() -> None:
    if not sys.stdin.readline():
        sys.exit(0)


def resident_bytes(kind: str) -> int:
    """Return the process's size now for `VmRSS`, and its largest so far for `VmHWM`."""
    return int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0]) * 1024


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resident_bytes("VmHWM")


def report(seconds: dict[str, float], tokens: float, **more: float) -> None:
    line = {"seconds": seconds, "tokens": tokens, "peak": peak_bytes(), **more}
    print(f"\n{REPORT}{json.dumps(line)}", flush=True)
