"""Small tasks that are generated in code, so that the recipes that use them need no files."""

import itertools
import random
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
VALIDATION_SIZE = 128


def arithmetic(split: str) -> list[Row]:
    problems = list(itertools.product(range(10, 100), "+-", range(2, 50)))
    random.Random(0).shuffle(problems)
    held_out = problems[:VALIDATION_SIZE]
    # 12 + 34 in training would give away 34 + 12 in validation.
    banned = {*held_out, *((b, sign, a) for a, sign, b in held_out if sign == "+")}
    chosen = held_out if split == "val" else [each for each in problems if each not in banned]
    return [
        {
            "data_source": "arithmetic",
            "prompt": [
                {"role": "system", "content": "Answer briefly."},
                {"role": "user", "content": f"What is {a} {sign} {b}?"},
            ],
            "reward_model": {"ground_truth": str(a + b if sign == "+" else a - b)},
        }
        for a, sign, b in chosen
    ]


def reviews(split: str) -> list[Row]:
    """The first words of a review. Validation has subjects that training never names."""
    seen = (
        "movie film book novel show play album song game meal hotel restaurant concert story "
        "script ending acting music service trip phone laptop class lecture"
    )
    unseen = "documentary sequel cafe museum poem camera festival podcast"
    openings = (
        "The {} was", "This {} is", "I thought the {} was", "Overall, the {}", "To me, this {}",
        "Honestly, the {}", "My friend said the {}", "In the end, the {} felt", "That {} seemed",
        "Everyone agrees that the {}", "I found the {}", "Last night's {}", "Their new {} is",
        "Frankly, this {} has", "We expected the {} to", "Critics say the {}",
    )  # fmt: skip
    return [
        {"data_source": "reviews", "prompt": opening.format(subject)}
        for subject in (unseen if split == "val" else seen).split()
        for opening in openings
    ]


def questions(split: str) -> list[Row]:
    """Everyday questions with no marked answer. Validation pairs a form and a topic anew."""
    topics = "rivers bees chess coffee sleep trains music rain bread whales planets maps"
    forms = (
        "Tell me about {}.", "Give me one fact about {}.", "Why do people care about {}?",
        "Explain {} to a child.", "Write a sentence about {}.", "Give me a tip about {}.",
        "What is surprising about {}?", "Describe {} briefly.", "Ask me a question about {}.",
        "What is the history of {}?", "Start a story about {}.", "How can I learn about {}?",
        "Name a myth about {}.", "Write a slogan for {}.", "What is the future of {}?",
        "Write a short poem about {}.",
    )  # fmt: skip
    return [
        {"data_source": "questions", "prompt": form.format(topic)}
        for row, topic in enumerate(topics.split())
        for column, form in enumerate(forms)
        if ((row + column) % 4 == 0) == (split == "val")
    ]


TASKS: dict[str, Callable[[str], list[Row]]] = {
    "builtin:arithmetic": arithmetic,
    "builtin:reviews": reviews,
    "builtin:questions": questions,
}
