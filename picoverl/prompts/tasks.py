"""Generates small tasks in code, so that the recipes that use them need no files."""

import itertools
import random
from collections.abc import Callable

from picoverl.prompts.rows import Row

VALIDATION_SIZE = 128


def arithmetic(split: str) -> list[Row]:
    """Return sums and differences of two numbers, with their answers."""
    problems = list(itertools.product(range(10, 100), "+-", range(2, 50)))
    random.Random(0).shuffle(problems)
    held_out = problems[:VALIDATION_SIZE]
    if split == "val":
        problems = held_out
    else:
        banned = set(held_out)
        for a, sign, b in held_out:
            if sign == "+":  # 12 + 34 in training would give away 34 + 12 in validation
                banned.add((b, sign, a))
        problems = [problem for problem in problems if problem not in banned]

    rows = []
    for a, sign, b in problems:
        answer = a + b if sign == "+" else a - b
        prompt = [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": f"What is {a} {sign} {b}?"},
        ]
        truth = {"ground_truth": str(answer)}
        rows.append({"data_source": "arithmetic", "prompt": prompt, "reward_model": truth})
    return rows


def reviews(split: str) -> list[Row]:
    """Return the first words of reviews. Validation has subjects that training never names."""
    subjects = {
        "train": [
            "movie", "film", "book", "novel", "show", "play", "album", "song", "game", "meal",
            "hotel", "restaurant", "concert", "story", "script", "ending", "acting", "music",
            "service", "trip", "phone", "laptop", "class", "lecture",
        ],
        "val": ["documentary", "sequel", "cafe", "museum", "poem", "camera", "festival", "podcast"],
    }  # fmt: skip
    openings = (
        "The {} was", "This {} is", "I thought the {} was", "Overall, the {}", "To me, this {}",
        "Honestly, the {}", "My friend said the {}", "In the end, the {} felt", "That {} seemed",
        "Everyone agrees that the {}", "I found the {}", "Last night's {}", "Their new {} is",
        "Frankly, this {} has", "We expected the {} to", "Critics say the {}",
    )  # fmt: skip
    rows = []
    for subject, opening in itertools.product(subjects[split], openings):
        rows.append({"data_source": "reviews", "prompt": opening.format(subject)})
    return rows


def questions(split: str) -> list[Row]:
    """Return everyday questions without answers. Validation has new pairs of form and topic."""
    topics = (
        "rivers", "bees", "chess", "coffee", "sleep", "trains", "music", "rain", "bread", "whales",
        "planets", "maps",
    )  # fmt: skip
    forms = (
        "Tell me about {}.", "Give me one fact about {}.", "Why do people care about {}?",
        "Explain {} to a child.", "Write a sentence about {}.", "Give me a tip about {}.",
        "What is surprising about {}?", "Describe {} briefly.", "Ask me a question about {}.",
        "What is the history of {}?", "Start a story about {}.", "How can I learn about {}?",
        "Name a myth about {}.", "Write a slogan for {}.", "What is the future of {}?",
        "Write a short poem about {}.",
    )  # fmt: skip
    rows = []
    for topic_index, topic in enumerate(topics):
        for form_index, form in enumerate(forms):
            is_held_out = (topic_index + form_index) % 4 == 0
            if is_held_out == (split == "val"):
                rows.append({"data_source": "questions", "prompt": form.format(topic)})
    return rows


TASKS: dict[str, Callable[[str], list[Row]]] = {
    "builtin:arithmetic": arithmetic,
    "builtin:reviews": reviews,
    "builtin:questions": questions,
}
