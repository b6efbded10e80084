"""The built-in rules, and how a batch is scored."""

import json
import os
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring_helpers import FUNCTION, NO_FUNCTION, score

import rewards
from picoverl.errors import ConfigError


@pytest.mark.parametrize(
    ("response", "truth", "right"),
    [
        *[
            (text, "18", True)
            for text in ("#### 18.", "#### 18.00", "#### $18", "####18", "#### **18**")
        ],
        ("#### 18" + " and so on" * 45, "18", True),
        ("#### 5\n#### 18 dollars\n#### Notes", "18", True),
        ("#### 1,234", "1234", True),
        ("#### 1234", "1,234", True),
        ("#### -3", "-3", True),
        ("#### -3", "3", False),
        ("#### 1/2", "1", False),
        ("#### 1/2", "0.5", True),
        ("#### 1/0", "1", False),
        ("#### 1,23", "1", False),
        ("#### 18\n#### 1,23", "18", False),
        ("#### 2e5", "2", False),
        ("#### 0", 0, True),
        ("#### 0", "0.5", False),
        ("#### .5", 0.5, True),
        ("It is 18", "18", False),
        ("#### " + "9" * 5000, "18", False),
        *[("#### 18", truth, True) for truth in (18, 18.0, np.int64(18), "018")],
    ],
)
def test_gsm8k(response, truth, right):
    assert bool(rewards.gsm8k(response, truth, False)) is right


@given(
    st.integers(-(10**20), 10**20),
    st.sampled_from(["{}", "{:,}", "{}.0", "{:,}.", "{} eggs"]),
    st.text(),
)
def test_numbers_compare_by_exact_value(number, form, noise):
    response = f"{noise}\n#### {form.format(number)}"
    assert rewards.gsm8k(response, number, False) and not rewards.gsm8k(response, number + 1, False)
    assert isinstance(rewards.as_number(noise), Fraction | None)


def test_gsm8k_agrees_with_every_published_mark(gsm8k):
    count, disagreements = 0, []
    for line in (gsm8k / "example_model_solutions.jsonl").read_text().splitlines():
        problem = json.loads(line)
        truth = problem["ground_truth"].rpartition("A:")[2].strip()
        for attempt in problem.values():
            if not isinstance(attempt, dict):
                continue
            count += 1
            response = attempt["solution"].replace("A:", "####")
            if bool(rewards.gsm8k(response, truth, False)) != attempt["is_correct"]:
                disagreements.append((response[-60:], truth))
    assert count == 5276 and disagreements == []


def test_the_demos_rule():
    assert rewards.arithmetic("59 + 28 = 87.", "87", False)
    assert rewards.arithmetic("It is -4", "-4", False)
    assert not rewards.arithmetic("59 + 28 = 87", "87", True)
    assert not rewards.arithmetic("87 + 1", "87", False)
    assert rewards.arithmetic("500 + 500 = 1,000.", "1000", False)
    assert not rewards.arithmetic("1,000", "0", False)
    assert rewards.arithmetic("3,4", "4", False)


def test_rules_see_the_response_alone(toy):
    samples = [("#### 18.", "18"), ("no idea", "18"), ("#### 18", "18")]
    assert score(toy, samples, NO_FUNCTION, source="openai/gsm8k").scores.tolist() == [1, 0, 1]
    strict = score(toy, samples, NO_FUNCTION, "reward.gsm8k_method=strict", source="openai/gsm8k")
    assert strict.scores.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"Answer: 2\sqrt{3}", r"2\sqrt{3}", 2),
        ("Answer: (3, 5)", "(3,5)", 5),
        ("Not \\boxed{5}.\nAnswer: 12", 12, 5),
        ("Answer: 5\nNo: \\boxed{12}", 12, 5),
        ("Answer: 5\nNo.\nAnswer: 12\n\nI checked it 5 times.", 12, 5),
        (r"**Final Answer:** $\frac{\pi}{2}$.", r"\frac{\pi}{2}", 2),
        ("**Answer**:\n\\[\n3 + 4i\n\\]", "3+4i", 3),
        (r"answer: \boxed{x^2 + 1}", "1+x^2", 1),
        ("Answer: x^2 + 1", "1+x^2", 1),
        (r"Answer: 5\pi square units", r"5\pi", 5),
        (r"Answer: The area is 5\pi.", r"5\pi", 5),
        (r"Answer: [0, \infty)", r"[0,\infty)", 0),
        ("Answer: -1, 4", "4, -1", 4),
        ("Answer: 1,000", 1000, 1),
        ("Answer: 2.5", r"\frac52", 2),
        (r"Answer: \$18", 18, 1),
        ("Answer: 0.00001", 1e-5, 1),
        ("Answer: Evelyn", r"\text{Evelyn}", 1),
        (r"So the answer is 2\sqrt{3}.", r"2\sqrt{3}", 2),
        (r"\boxed{5}. This answer is 1 of many.", 5, 1),
        ("Answer: since both sides match, we get $8$ in total", 8, 1),
    ],
)
def test_the_final_answer_is_read_whole(response, right, wrong):
    pytest.importorskip("math_verify")
    assert rewards.competition_maths(response, right, False)
    assert rewards.competition_maths(response, wrong, False) is False


def test_competition_maths(toy):
    pytest.importorskip("math_verify")
    for source in ("lighteval/MATH", "math_dapo", "aime2024", "numina_olympiads"):
        assert rewards.rule_for(source) is rewards.competition_maths
    assert rewards.competition_maths(r"So \boxed{\frac{\sqrt2}{2}}.", r"\frac{1}{\sqrt{2}}", False)
    assert rewards.competition_maths("Answer: 25", "025", False)
    samples = [("it is $2/4$", r"\frac12"), ("it is $3$", 4), ("", "1")]
    assert score(toy, samples, NO_FUNCTION, source="math").scores.tolist() == [1, 0, 0]


def test_custom_functions_plain_async_and_batched(toy):
    samples = [("x" * length, "1") for length in (3, 1, 4, 2)]
    batch = score(toy, samples, f"{FUNCTION}.name=echo")
    assert batch.scores.tolist() == [3, 1, 4, 2]
    assert batch.score_parts["extra"].tolist() == [0, 1, 2, 3]
    assert len(set(batch.score_parts["pid"].tolist()) - {os.getpid()}) == 2
    for workers in (0, 2):
        changes = (
            f"{FUNCTION}.name=later {FUNCTION}.reward_kwargs.factor=2 reward.num_workers={workers}"
        )
        assert score(toy, samples, changes).scores.tolist() == [6, 2, 8, 4]
    batched = score(toy, samples, f"{FUNCTION}.name=batched reward.reward_manager.name=batch")
    assert batched.scores.tolist() == [403, 401, 404, 402]


def test_an_endless_loop_is_stopped_and_counted(toy):
    samples = [("x", truth) for truth in ("ok", "loop", "alarm", "ok")]
    changes = (
        f"{FUNCTION}.name=as_told reward.timeout=1 reward.timeout_score=-2 reward.num_workers=1"
    )
    batch = score(toy, samples, changes)
    assert batch.scores.tolist() == [1, -2, 1, 1]
    assert batch.failure == ["", "timeout", "", ""] and batch.scored.all()
    assert "reward.timeout" in batch.info[1]["error"]


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        ("raise", "Traceback.*the scorer's own mistake"),
        ("die", "exit status 3"),
        ("none", "returned None"),
        ("nan", "returned nan"),
        ("text", "returned '1'"),
        ("no score", "returned {'acc': 1}"),
    ],
)
def test_a_failure_ends_the_run_with_its_row(toy, truth, words):
    with pytest.raises(RuntimeError, match=f"(?s)file, row 1.*{words}"):
        score(toy, [("x", "ok"), ("x", truth)], f"{FUNCTION}.name=as_told")


def test_a_scorer_that_cannot_be_imported_is_named_by_line(toy, tmp_path):
    (tmp_path / "rewards.py").write_text("\nimport not_installed\n")
    with pytest.raises(ConfigError, match="rewards.py:2 raised ModuleNotFoundError"):
        toy.prepare(f"{FUNCTION}.path={tmp_path}/rewards.py")


def test_the_overlong_penalty(toy):
    samples, section = [("x" * length, "1") for length in (5, 6, 9)], "reward.reward_kwargs"
    changes = f"{FUNCTION}.name=as_told {section}.max_resp_len=10"
    changes += f" {section}.overlong_buffer_cfg={{enable:true,len:4,penalty_factor:2}}"
    assert score(toy, samples, changes).scores.tolist() == [1, 0.5, -1]
    assert score(toy, samples, changes, training=False).scores.tolist() == [1, 1, 1]
