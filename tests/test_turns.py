"""Every reader of a turn sees its prefill, and neither its reasoning nor working that was cut."""

import published
import pytest
import tiny
import torch
from conversations import CHATML, KEY, TOOLS, byte_tokenizer, call, heard
from harness import ROOT
from scoring_helpers import FUNCTION, NO_FUNCTION

import rewards
from picoverl.prompts import tokens
from picoverl.prompts.responses import Reader, TurnStart

CONTINUE = "data.continue_final_message=true"
GUESSING = f"{KEY}.enable=true {KEY}.environment.path={ROOT}/examples/guessing_game.py"
QUESTION = {"role": "user", "content": "Hi"}
LONG = " and so on" * 30  # longer than the text in which a template's opener is sought
TRIMMING = CHATML.replace("m.content", "m.content | trim")
OPENING = CHATML.replace("{{ m.content", "{{ '<think>' if m.role == 'assistant' }}{{ m.content")


def prefilled(text, truth="18", source="gsm8k"):
    return [tiny.row([QUESTION, {"role": "assistant", "content": text}], truth, source)]


@pytest.mark.parametrize(
    ("template", "prefill", "sampled", "said"),
    [
        (CHATML, "####", " 18", "#### 18"),
        (CHATML, f"#### 18{LONG}", ".", f"#### 18{LONG}."),
        (CHATML, "1 ", "8", "1 8"),
        (TRIMMING, "1 ", "8", "18"),
        (CHATML, f"<think>{LONG}", " 7", ""),
        (CHATML, f"<think>7{LONG}", "</think>\n\n18", "18"),
        (CHATML, "<thi", "nk>7", ""),
        (OPENING, LONG, " 7", ""),
        (OPENING, f"7</think>{LONG} 1", "8", f"{LONG.strip()} 18"),
        (OPENING, "", "7", ""),
    ],
    ids=range(10),
)
def test_a_prefill_and_its_continuation_are_one_message(template, prefill, sampled, said):
    words, messages = byte_tokenizer(template), prefilled(prefill)[0]["prompt"]
    prompt = tokens.render(messages, words, {"continue_final_message": True})
    start = Reader(words, [], True).turn_start(torch.tensor(words(prompt).input_ids), messages)
    assert start.said(sampled) == said


def test_a_rule_reads_the_prefill_only_if_the_model_continues_it(play):
    assert play([" 18"], f"{NO_FUNCTION} {CONTINUE}", rows=prefilled("####")).scores == 1
    new_turn = f"{NO_FUNCTION} data.continue_final_message=false"
    assert play([" 18"], new_turn, rows=prefilled("####")).scores == 0


def test_the_prefill_counts_for_geometry3ks_form(play):
    pytest.importorskip("math_verify")
    rows = prefilled("<think>", "3", "hiyouga/geometry3k")
    assert play([r"Half.</think>\boxed{3}"], f"{NO_FUNCTION} {CONTINUE}", rows=rows).scores == 1


def test_a_call_may_start_in_the_prefill_and_is_made_once(play):
    whole = call("add", a=19, b=23)
    rows = prefilled(f"<think>{call('add', a=1, b=1)}{LONG}</think>{whole[:20]}", "42")
    batch = play([whole[20:], "#### 42"], f"{TOOLS} {CONTINUE} {NO_FUNCTION}", rows=rows)
    assert heard(batch) == ["42"] and batch.scores == 1


def test_an_environment_gets_the_prefill_and_no_reasoning(play):
    changes = f"{GUESSING} {NO_FUNCTION}"
    assert play(["<think>3 or 5?</think>7"], changes, rows=[tiny.row("Hi", "7")]).scores == 1
    rows = prefilled("<think>3?</think>7", "7", "toy")
    assert play([", I say."], f"{changes} {CONTINUE}", rows=rows).scores == 1


def test_only_a_custom_scorer_and_an_environment_that_asks_get_the_reasoning(play, tmp_path):
    (tmp_path / "asking.py").write_text(
        "class Environment:\n"
        "    def step(self, message, full_message):\n"
        "        return '', (message, full_message) == ('7', '<think>3</think>7'), True\n"
        "def compute_score(solution_str):\n"
        "    return 2 * (solution_str == '<think>3</think>7')\n"
    )
    path = tmp_path / "asking.py"
    changes = f"{KEY}.enable=true {KEY}.environment.path={path} {FUNCTION}.path={path}"
    assert play(["<think>3</think>7"], changes).scores == 3


def test_a_reward_model_gets_the_prefill_and_no_reasoning(play, tmp_path):
    template = "{% for m in messages %}{{ m.content }}?{% endfor %}"
    model, words = tiny.classifier(), tiny.tokenizer(template=template)
    path = tiny.save(tmp_path / "judge", model, words)
    changes = f"{NO_FUNCTION} {CONTINUE} reward.reward_model.enable=true"
    changes += f" reward.reward_model.model_path={path} data.max_response_length=99"
    ids = words("Hi?it is 18?", add_special_tokens=False, return_tensors="pt").input_ids
    expected = pytest.approx(model(ids).logits.item(), abs=1e-5)
    assert play([" 18"], changes, rows=prefilled("<think>a</think>it is")).scores.item() == expected
    assert (
        play(["c</think>\nit is 18"], changes, rows=prefilled("<think>b")).scores.item() == expected
    )


@pytest.mark.parametrize(
    ("rule", "response", "is_answer"),
    [
        (rewards.competition_maths, "First we have 7 and and and", False),
        (rewards.competition_maths, "First we have $7$.\nThen", False),
        (rewards.competition_maths, "If the answer is 7.\nThen", False),
        (rewards.competition_maths, "Answer: 7", False),
        (rewards.competition_maths, r"So 7 is \boxed{7", False),
        (rewards.competition_maths, "Answer: 7\nTo check, 3 and", True),
        (rewards.competition_maths, r"\boxed{\frac{14}{2}}. To check, 3 and", True),
        (rewards.gsm8k, "#### 7", False),
        (rewards.gsm8k, "#### 7.", False),
        (rewards.gsm8k, "#### 7\nQuestion 2", True),
    ],
)
def test_a_response_that_was_cut_off_counts_only_with_a_finished_answer(rule, response, is_answer):
    pytest.importorskip("math_verify")
    assert rule(response, "7", True) is (True if is_answer else None)


def test_working_that_reaches_the_limit_scores_nothing(play):
    pytest.importorskip("math_verify")
    said, rows = "First we have 7 and and and", [tiny.row("Hi", "7", "math")]
    assert play([said], f"{NO_FUNCTION} data.max_response_length=27", rows=rows).scores == 0
    assert play([said], f"{NO_FUNCTION} data.max_response_length=28", rows=rows).scores == 1


@pytest.mark.parametrize(
    "name", ["qwen3", "glm4moe", "gptoss", "inkling", "muse_spark", "mistral_medium_3_5"]
)
def test_reasoning_is_removed_as_the_published_templates_write_it(name):
    words = byte_tokenizer(published.template(name))
    words.bos_token = words.eos_token
    fields = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Maybe 3.")
    messages = [QUESTION, {"role": "assistant", "content": "It is 7.", **fields}]
    prompt = tokens.render([QUESTION], words, {})
    turn = tokens.render(messages, words, {"add_generation_prompt": False}).removeprefix(prompt)
    turn = turn[: turn.index("It is 7.")] + "It is 7."
    assert "Maybe 3." in turn and TurnStart("", "").said(turn) == "It is 7."
