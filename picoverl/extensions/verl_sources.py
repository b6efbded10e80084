"""Scores verl's data sources that have no rule in rewards.py: Geometry3K and Search-R1's.

The scores are verl's, except that only what the model said outside its reasoning can be an answer.
"""

import json
import re
import string
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from picoverl.scoring import answers
from picoverl.scoring.results import Sample

FORM_WEIGHT = 0.1  # of Geometry3K's score
MAX_ANSWER_TAGS = 10  # with more, a right answer to Search-R1 earns a quarter


class Source(NamedTuple):
    score: Callable[[Sample], dict[str, float]]
    check_truth: Callable[[Any], Any]  # it raises ValueError for one that cannot be compared


def source_for(data_source: str) -> Source | None:
    if data_source == "hiyouga/geometry3k":
        return Source(geometry, _check_expression)
    if data_source.startswith("searchR1_"):
        return Source(search, _accepted_answers)
    return None


def geometry(sample: Sample) -> dict[str, float]:
    """Score the last box, and the form: a block of reasoning, and then a box."""
    box = sample.answer[answers.last_box(sample.answer)]
    is_right = bool(box) and answers.are_equal(sample.ground_truth, answers.final_answer(box))
    message = sample.prefill + sample.solution_str
    after_reasoning = message.partition("</think>")[2]
    has_box = "}" in after_reasoning.partition(r"\boxed{")[2]
    has_form = message.startswith("<think>") and has_box
    score = (1 - FORM_WEIGHT) * is_right + FORM_WEIGHT * has_form
    return {"score": score, "acc": float(is_right), "unparsable": float(not box)}


def _check_expression(truth: Any) -> None:
    if isinstance(truth, list | dict):
        raise ValueError("it is no single value")
    import math_verify  # noqa: F401  # so that its absence is found before the run


def search(sample: Sample) -> dict[str, float]:
    """Compare the last <answer> with each accepted one, as text."""
    said = "\n".join(turn["content"] for turn in sample.said if turn["role"] == "assistant")
    found = re.findall("<answer>(.*?)</answer>", said, re.DOTALL)
    accepted = map(_normalised, _accepted_answers(sample.ground_truth))
    is_right = bool(found) and _normalised(found[-1]) in accepted
    score = float(is_right)
    if max(said.count("<answer>"), said.count("</answer>")) > MAX_ANSWER_TAGS:
        score /= 4
    return {"score": score, "acc": float(is_right), "unparsable": float(not found)}


def _accepted_answers(truth: Any) -> list[str]:
    """Return the texts in a ground truth: {"target": [...]}, such a list, or one text."""
    if isinstance(truth, str) and truth.startswith(("{", "[")):  # as a CSV file holds it
        with suppress(ValueError):
            truth = json.loads(truth)
    if isinstance(truth, dict):
        truth = truth.get("target")
    accepted = truth if isinstance(truth, list) else [truth]
    if not accepted or not all(isinstance(answer, str | int | float) for answer in accepted):
        raise ValueError('it is neither {"target": [answers]} nor a list of answers')
    return list(map(str, accepted))


def _normalised(text: str) -> list[str]:
    """Return a text's words, without case, punctuation and articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(an?|the)\b", " ", bare).split()
