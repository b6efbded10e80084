"""Time 256 calls of a scorer that only waits, as a judge does: `python -m benchmarks.scoring`."""

import argparse
import asyncio
import time
from contextlib import closing

from transformers import AutoTokenizer

import config
from data import Batch
from rewards import Scorer


def plain(solution_str: str) -> float:
    time.sleep(0.1)
    return 1.0


async def judge(solution_str: str) -> float:
    await asyncio.sleep(1)
    return 1.0


def seconds(name: str) -> float:
    key = "reward.custom_reward_function"
    cfg = config.load({f"{key}.path": __file__, f"{key}.name": name})
    batch = Batch.from_tokens([[1]] * 256, [[2]] * 256, [0] * 256)
    with closing(Scorer(cfg)) as scorer:
        scorer.start(AutoTokenizer.from_pretrained(cfg.model.path), stop_ids=())
        start = time.perf_counter()
        assert scorer.score(batch, training=True).scores.sum() == 256
        return time.perf_counter() - start


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, wait in (("plain", 0.1), ("judge", 1)):
        taken = seconds(name)
        print(f"{name}: {taken:.1f} s, which is {256 * wait / taken:.0f} times as fast as in turn")
