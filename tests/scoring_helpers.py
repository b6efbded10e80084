"""Scores given texts without training, and writes users' files for the tests of scorers."""

import textwrap
from contextlib import closing
from dataclasses import replace

import harness
import psutil
import tiny
import torch
from replay import Replay

from data import Batch, Prompt
from picoverl import distributed
from rewards import Scorer

FUNCTION = "reward.custom_reward_function"
NO_FUNCTION = f"{FUNCTION}.path=null"
OWN = f"{FUNCTION}.path={harness.ROOT}/tests/own_code.py {FUNCTION}.name="  # append the name


def score(toy, samples, *changes, source="toy", training=True, tokenizer=None):
    """Return a scored batch for these pairs of a response and its ground truth.

    The prompt holds an answer too, which must not count.
    """
    tokenizer = tokenizer or tiny.tokenizer()
    messages = [{"role": "user", "content": "#### 18"}]
    prompts, responses = [], []
    for row, (text, truth) in enumerate(samples):
        prompt_ids = torch.tensor(tokenizer("#### 18")["input_ids"])
        prompts.append(Prompt(prompt_ids, messages, source, truth, {"n": row}, f"file, row {row}"))
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        responses.append([*ids, tokenizer.eos_token_id])
    batch = Batch.from_tokens(prompts, responses, [0] * len(samples))
    batch = replace(batch, prompts=prompts, group=torch.arange(len(samples)))  # each is a group

    distributed.start(60)
    scorer = Scorer(toy.command("reward.num_workers=2", *changes).config)
    scorer.start(tokenizer, [tokenizer.eos_token_id])
    with closing(scorer):
        return scorer.score(batch, training)


class WithTokenRewards(Replay):
    """Replays a run that was scored by `by_token` in own_code.py."""

    def token_rewards(self, sample):
        return torch.tensor(sample["response_ids"]) % 3 / 4


USER_FILE_HEADER = """\
import asyncio, atexit, multiprocessing, os, re, signal, socket, sqlite3, subprocess
import threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
HERE = os.path.dirname(__file__)
def _note(pid):
    with open(HERE + "/pids", "a") as file:
        print(pid, file=file)
def _compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
"""


def user_file(tmp_path, code):
    """Write the header and this code to a file with a name of its own, and return its path."""
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(USER_FILE_HEADER + textwrap.dedent(code))
    return path


def surviving_processes(tmp_path):
    """Return the processes that a user's file has passed to `_note`, and that have not ended."""
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert pids
    return harness.survivors([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])
