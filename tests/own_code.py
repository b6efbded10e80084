"""Scorers, samplers and methods, as a researcher would write them."""

import asyncio
import json
import random
import urllib.request
import zlib

from picoverl.tools import BaseTool, ToolResponse


def _noise(text):
    return zlib.crc32(str(text).encode()) % 100 / 100


def curious(level, prompt, prompt_ids, response_ids, finish_reason, split, step, **others):
    seen = [level, prompt, prompt_ids, response_ids, finish_reason, split, step, sorted(others)]
    return {"score": _noise(response_ids), "seen": seen, "remark": "fine"}


def by_token(response_ids):
    return {"score": _noise(response_ids), "token_rewards": [x % 3 / 4 for x in response_ids]}


def too_few(response_ids):
    return {"score": 0, "token_rewards": response_ids[1:]}


def ranked(solution_strs, ground_truths):
    """A sample's score depends on all the others of its call."""
    return [
        {"score": sum(other < text for other in solution_strs) / 4, "size": len(solution_strs)}
        | {"truths": len(set(ground_truths))}
        for text in solution_strs
    ]


def trl_echo(prompts, completions, completion_ids, level, trainer_state, **others):
    lists = zip(prompts, completions, completion_ids, level, strict=True)
    return [
        {"score": 0.5, "seen": [*sample, trainer_state.global_step, len(prompts), sorted(others)]}
        for sample in lists
    ]


def length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


async def hard_only(completions, level, **_):
    return [1.0 if value else None for value in level]


async def judge(solution_str, url):
    def ask():
        request = urllib.request.Request(url, json.dumps(solution_str).encode())
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["score"]

    # asyncio's own pool has fewer threads than a judge has calls.
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(threads.submit(ask))
    finally:
        threads.shutdown(wait=False)


def down_in_step_two(response_ids, step):
    if step == 2:
        raise OSError("the judge is down")
    return _noise(response_ids)


class Sampler:
    """What it draws depends on all that it has drawn and heard."""

    def __init__(self, rows, seed):
        self.weights, self.draws = [1.0 + len(row["prompt"]) for row in rows], seed

    def sample(self, step, size):
        self.draws += step
        return random.Random(self.draws).choices(range(len(self.weights)), self.weights, k=size)

    def update(self, indices, scores):
        for index, own in zip(indices, scores, strict=True):
            self.weights[index] += 9 * (max(own) - min(own))

    def state_dict(self):
        return {"weights": self.weights, "draws": self.draws}

    def load_state_dict(self, state):
        vars(self).update(state)


class Beyond:
    def sample(self, step, size):
        return [99] * size


class Lookup(BaseTool):
    async def create(self, instance_id=None, create_kwargs=None, **_):
        self.table = create_kwargs.get("table", {})
        self._note("create")
        return await super().create(instance_id)

    async def execute(self, instance_id, parameters, **_):
        self._note("execute")
        return ToolResponse(text=self.table[parameters["key"]]), 0.25, {}

    async def release(self, instance_id, **_):
        self._note("release")

    def _note(self, word):
        with open(self.config["log"], "a") as file:
            file.write(f"{word} ")


class Counter:
    """An environment in TRL's form."""

    def reset(self, target, seed, **row):
        self.value, self.target = 0, target
        return f" Reach {target} in {row['unit']}."

    def increase(self, by: int) -> int:
        """Increase the counter.

        Args:
            by: How much.
        """
        self.value += by
        return self.value

    def get_reward(self):
        return 3.0 * (self.value == self.target)


class Fickle(Counter):
    def reset(self):
        self.value = self.target = 0
        return str(id(self))


class Opened:
    """Its opening depends on the group's seed, and its replies on all that was said."""

    def reset(self, seed):
        self.state = seed % 1000
        return str(self.state)

    def step(self, message):
        self.state = zlib.crc32(message.encode(), self.state)
        return "o" * (self.state % 4), self.state % 7 / 8, self.state % 5 < 1
