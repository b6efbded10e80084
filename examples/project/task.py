"""reasoning-gym's chain_sum at four levels: its data, its scorer and a curriculum.

`python examples/project/task.py` writes the data. https://github.com/open-thought/reasoning-gym
"""

import json
import random
from pathlib import Path
from typing import Any

import reasoning_gym

LEVELS = [(2, 1), (3, 1), (2, 2), (3, 2)]  # terms, and digits in each
TASK = reasoning_gym.create_dataset("chain_sum")


def problems(level: int) -> list[dict[str, Any]]:
    terms, digits = LEVELS[level]
    sizes = {"min_terms": terms, "max_terms": terms, "min_digits": digits, "max_digits": digits}
    entries = reasoning_gym.create_dataset("chain_sum", size=600, seed=0, **sizes)
    answers = {entry["question"]: entry["answer"] for entry in entries}  # each question once
    return [
        {"prompt": question, "answer": answer, "level": level, "data_source": f"level {level}"}
        for question, answer in answers.items()
    ]


def as_demonstration(row: dict[str, Any]) -> dict[str, Any]:
    turns = [("user", row["prompt"]), ("assistant", row["answer"])]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def compute_score(solution_str: str, answer: str) -> float:
    """Return 1 if the response matches the `answer` column. Give no partial credit."""
    return float(TASK.score_answer(solution_str.strip(), {"answer": answer}) == 1)


class Sampler:
    """Prefers the levels whose groups have mixed scores, since only those give GRPO a gradient."""

    def __init__(self, rows: list[dict[str, Any]], seed: int) -> None:
        self.levels, self.seed = [row["level"] for row in rows], seed
        self.mixed = [1.0] + [0.3] * (len(LEVELS) - 1)  # the running share of such groups

    def sample(self, step: int, size: int) -> list[int]:
        weights = [(self.mixed[x] + 0.05) / self.levels.count(x) for x in range(len(LEVELS))]
        rng = random.Random(f"{self.seed} {step}")
        return rng.choices(range(len(self.levels)), [weights[x] for x in self.levels], k=size)

    def update(self, indices: list[int], scores: list[list[float]]) -> None:
        for index, group in zip(indices, scores, strict=True):
            level = self.levels[index]
            self.mixed[level] += 0.1 * ((min(group) < max(group)) - self.mixed[level])

    def state_dict(self) -> dict[str, Any]:
        return {"mixed": self.mixed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mixed = state["mixed"]


if __name__ == "__main__":
    levels = [problems(level) for level in range(len(LEVELS))]
    files = {
        "val": [row for rows in levels for row in rows[:32]],
        "train": [row for rows in levels for row in rows[32:]],
        "sft_val": [as_demonstration(row) for row in levels[0][:32]],
        "sft": [as_demonstration(row) for row in levels[0][32:]],
    }
    (folder := Path("runs/project")).mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
