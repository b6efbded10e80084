"""256 calls that each wait 0.1 s, in turn and in parallel: `python -m benchmarks.scoring`."""

import time
from contextlib import closing

from config import RewardConfig
from picoverl.subprocesses.pool import Pool


def seconds(workers: int) -> float:
    start = time.perf_counter()
    with closing(Pool(time.sleep, workers)) as pool:
        list(pool.outcomes([0.1] * 256, timeout=60))
    return time.perf_counter() - start


if __name__ == "__main__":
    workers = RewardConfig().num_workers
    alone, together = seconds(0), seconds(workers)
    print(
        f"in turn {alone:.1f} s; {workers} workers {together:.1f} s; {alone / together:.1f} times"
    )
