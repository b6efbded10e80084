"""Measure the loading of prompts: `python -m benchmarks.data_loading 50000 500000`.

Each size is loaded twice by `train_ppo.py --check`, into an empty cache and then from it.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

WORDS = (
    "let the sum of all positive integers n such that a triangle with sides x y and z has area "
    "find remainder when divided by probability circle radius $x^2+1$ 12 345 equal to is"
)


def write_rows(path: Path, count: int) -> None:
    """Write word problems of 40 to 160 words, in verl's schema."""
    draw, words = random.Random(0), WORDS.split()

    def row(index: int) -> dict[str, object]:
        text = " ".join(draw.choices(words, k=draw.randint(40, 160)))
        return {
            "data_source": "gsm8k",
            "prompt": [{"role": "user", "content": text}],
            "reward_model": {"ground_truth": str(index)},
            "extra_info": {"index": index},
        }

    schema = pyarrow.Table.from_pylist([row(0)]).schema
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for start in range(0, count, 10_000):
            rows = [row(index) for index in range(start, min(start + 10_000, count))]
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


def measure(file: Path, cache: Path) -> tuple[float, float]:
    """Return the seconds, and the peak GB of memory that is not mapped from a file."""
    command = [sys.executable, "train_ppo.py", "--check", f"data.train_files={file}"]
    environment = os.environ | {"HF_DATASETS_CACHE": str(cache)}
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
            peak = max(peak, int(status.split()[0]) if status else 0)
            time.sleep(0.1)
    if process.returncode:
        sys.exit("The check failed.")
    return time.perf_counter() - start, peak * 1024 / 1e9


def main(counts: list[int]) -> None:
    print("   rows  first time    from the cache")
    for count in [1024, *counts]:  # the first line measures mostly the start-up
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.parquet")
            write_rows(file, count)
            runs = [measure(file, Path(folder, "cache")) for _ in range(2)]
        print(f"{count:7}", *(f"{seconds:5.0f} s {size:.2f} GB" for seconds, size in runs), sep="")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [50_000, 500_000])
