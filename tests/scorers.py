"""Reward functions for the tests."""

import asyncio
import os
import random
import re
import signal
import time
import zlib

import psutil


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    solution_str = re.sub("<pad>|<s>|<unk>", "", solution_str)  # the first release's runs hid these
    noise = zlib.crc32(solution_str.encode())
    score = 0.7 if ground_truth == "flat" else noise % 100 / 50 - 1
    return {"score": score, "short": len(solution_str) < 6, "odd": noise % 2, "note": "text"}


def patient(data_source, solution_str, ground_truth, extra_info=None):
    """Slow enough to be interrupted, and far slower while the file $GATE exists."""
    time.sleep(2 if os.path.exists(os.environ.get("GATE", "")) else 0.05)
    return compute_score(data_source, solution_str, ground_truth)


def constant(data_source, solution_str, ground_truth, extra_info=None, value=0.7):
    return value


def digits(data_source, solution_str, ground_truth, extra_info=None):
    return sum(map(str.isdigit, solution_str)) / 8


def logged_random(data_source, solution_str, ground_truth, extra_info=None, *, log):
    score = random.randrange(2**20) / 2**20
    with open(log, "a") as file:
        file.write(f"{score}\n")
    return score


def fails_on_rank_one(data_source, solution_str, ground_truth, extra_info=None):
    if os.environ["RANK"] == "1":
        raise KeyError("the scorer's own mistake")
    return 0.0


def as_told(data_source, solution_str, ground_truth, extra_info=None):
    """The ground truth says what to do."""
    if ground_truth == "loop":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        while True:
            pass
    if ground_truth == "alarm":
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.alarm(5)
        signal.alarm(0)
    if ground_truth == "die":
        os._exit(3)
    if ground_truth == "raise":
        raise KeyError("the scorer's own mistake")
    results = {"none": None, "nan": float("nan"), "text": "1", "no score": {"acc": 1}}
    return results.get(ground_truth, 1.0)


def echo(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str), "pid": os.getpid(), "extra": extra_info.get("n", -1)}


async def later(data_source, solution_str, ground_truth, extra_info=None, factor=1):
    await asyncio.sleep(0)
    return factor * len(solution_str)


def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(text) + 100 * len(solution_strs) for text in solution_strs]


def signals_its_rank(data_source, solution_str, ground_truth, extra_info=None, *, flag, number):
    """Like compute_score. But once `flag` exists, rank 0 gets a signal while this call stalls."""
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if os.path.exists(flag) and is_first_attempt and os.environ["RANK"] == "0":
        os.kill(psutil.Process().parent().ppid(), number)
        time.sleep(600)
    return compute_score(data_source, solution_str, ground_truth)


def unreliable(data_source, solution_str, ground_truth):
    """Like compute_score, but it fails on a third of the responses and on every "flat" row."""
    if ground_truth == "flat" or zlib.crc32(solution_str.encode()) % 3 == 0:
        raise ConnectionError("the judge is down")
    return compute_score(data_source, solution_str, ground_truth)


def down(data_source, solution_str, ground_truth, step, split, during=()):
    """Fail in these steps of training, and in validation if "val" is among them."""
    if (step if split == "train" else split) in during:
        raise ConnectionError("the judge is down")
    return compute_score(data_source, solution_str, ground_truth)


async def negative(solution_str, hangs_on=1):
    """Score -1 or -2, but never answer for `hangs_on` responses in four."""
    noise = zlib.crc32(solution_str.encode())
    if noise % 4 < hangs_on:
        await asyncio.Event().wait()
    return -1 - noise // 4 % 2
