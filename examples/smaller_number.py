"""A task on which only being right can gain: name the smaller of two numbers.

A base model already answers with one of the two, and every answer has two tokens.
"""

import itertools
import random
from typing import Any

VALIDATION_PAIRS = 64


def problems(data_files: list[str], **_: Any) -> list[dict[str, Any]]:
    """Return the rows of "train" or "val". No pair of numbers is in both, in either order."""
    pairs = list(itertools.combinations(range(10, 100), 2))
    random.Random(0).shuffle(pairs)
    is_validation = data_files == ["val"]
    rows = []
    for pair in pairs[:VALIDATION_PAIRS] if is_validation else pairs[VALIDATION_PAIRS:]:
        for first, second in itertools.permutations(pair):
            prompt = f"Which is smaller: {first} or {second}?\nAnswer: "
            rows.append({"prompt": prompt, "smaller": str(min(pair)), "larger": str(max(pair))})
    return rows


def compute_score(solution_str: str, smaller: str, larger: str) -> dict[str, float]:
    """Score 1 for the smaller number, and count the answers that name either."""
    return {
        "score": float(solution_str == smaller),
        "well_formed": float(solution_str in (smaller, larger)),
    }
