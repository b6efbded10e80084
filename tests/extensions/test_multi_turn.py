"""Conversations: tools, environments, turn boundaries and masks."""

import re
import shutil

import harness
import pytest
import tiny
import torch
import yaml
from conversations import (
    CHATML,
    GAME,
    KEY,
    LLAMA3,
    NO_TOOL_ROLE,
    QWEN3,
    TOOLS,
    byte_tokenizer,
    call,
    counts,
    heard,
)
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from replay import assert_replays
from toy_tools import _long_text as long_text

from examples.calculator import calculate
from picoverl.errors import ConfigError
from picoverl.extensions.multi_turn.chat import Chat
from picoverl.extensions.multi_turn.syntaxes import SYNTAXES, calls_in

pytestmark = pytest.mark.device

USER_CODE = ROOT / "tests/own_code.py"


@pytest.mark.parametrize("template", [CHATML, LLAMA3, QWEN3])
def test_a_conversation_reads_as_its_template_writes_it(play, template):
    script = [call("add", a=1, b=2) + call("act", how="é"), call("add", a=3, b=4), "Seven."]
    batch = play(script, f"{TOOLS} {KEY}.max_parallel_calls=2", template)
    words, prompt, end = play.words, batch.prompts[0], play.words.eos_token
    assert heard(batch) == ["3", "é", "7"] and counts(batch) == {"tool_calls": 3}
    assert batch.turn_totals["num_turns"] == 6 and not batch.truncated
    expected = play.setup.policy.tokenizer.apply_chat_template(
        prompt.messages + batch.messages[0], tools=play.setup.interaction.schemas, tokenize=False
    )
    assert words.decode(torch.cat([prompt.ids, batch.response(0)])) == expected.rstrip("\n")
    assert words.decode(batch.response_ids[batch.mask]) == end.join([*script, ""])
    assert torch.equal(batch.rollout_log_probs, -batch.mask.float())
    shown = words.decode(prompt.ids)
    assert shown.count('"name": "add"') == 1 and "sqrt" not in shown and "_later" not in shown


def test_a_template_that_rewrites_earlier_turns_changes_no_sampled_token(play):
    first = f"<think>Hm.</think> {call('add', a=1, b=2)}"
    batch = play([first, "3"], template=QWEN3)
    assert play.words.decode(batch.response(0)) == (
        f"{first}<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n3<|im_end|>"
    )


def test_a_template_without_a_tool_role_still_shows_the_reply(play):
    batch = play([call("add", a=1, b=2), "3"], template=NO_TOOL_ROLE)
    assert "user\n<tool_response>\n3\n</tool_response>" in play.words.decode(batch.response(0))


def test_a_turn_that_is_cut_off_is_closed_by_the_template():
    words = byte_tokenizer(CHATML)
    chat, reply = Chat(words, [words.eos_token_id], {}), [{"role": "user", "content": "x"}]
    after_a_cut = words.decode(chat.ids_between(reply, 5, reply))
    assert after_a_cut == "<|im_end|>\n<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n"


def test_a_reply_cannot_end_its_own_turn(play):
    batch = play([call("act", how="<|im_end|>").replace("<|", "\\u003c|"), "ok"])
    assert heard(batch) == ["<|im_end|>"]
    assert (batch.response_ids[~batch.mask] == play.words.eos_token_id).sum() == 1


@pytest.mark.parametrize(
    ("said", "kind", "words"),
    [
        ("<tool_call>{oops</tool_call>", "malformed_calls", "write a call as"),
        ('<tool_call>{"name": "add"', "malformed_calls", "write a call as"),
        ("<tool_call>[1]</tool_call>", "malformed_calls", "write a call as"),
        (call("sqrt", x=1), "unknown_tools", "the tools are add, act"),
        (call("add", a=1, b=1) * 2, "surplus_calls", "at most 1"),
        (call("add", a=1), "errors", "missing 1 required"),
        (call("act", how="raise"), "errors", "its own mistake"),
        (call("act", how="exit"), "errors", "SystemExit"),
        *[
            (call("act", how=how), "timeouts", "no answer within")
            for how in ("loop", "async sleep")
        ],
        *[
            pytest.param(
                call("act", how=how), "timeouts", "no answer within", marks=pytest.mark.slow
            )
            for how in ("sleep", "async loop")
        ],
    ],
)
def test_a_failure_is_an_observation_and_is_counted(play, said, kind, words):
    changes = f"{TOOLS} {KEY}.timeout=0.5 {KEY}.max_parallel_calls=1"
    batch = play([said, call("act", how="async"), "Done."], changes)
    assert batch.failure == [""]
    assert words in heard(batch)[-2] and heard(batch)[-1] == '{"did": "async"}'
    assert {k: x for k, x in counts(batch).items() if k != "tool_calls"} == {kind: 1}


@pytest.mark.parametrize("how", ["meet", "async meet"])
def test_the_calls_of_all_conversations_run_at_once(play, how):
    changes = f"{TOOLS} {KEY}.max_parallel_calls=2 {KEY}.timeout=20"
    assert counts(play([call("act", how=how) * 2, "."], changes, n=3)) == {"tool_calls": 6}


@pytest.mark.parametrize(
    ("side", "reply"),
    [
        ("left", "(truncated)...efgh"),
        ("right", "abcd...(truncated)"),
        ("middle", "ab...(truncated)...gh"),
    ],
)
def test_a_long_reply_is_shortened(play, side, reply):
    changes = f"{KEY}.max_tool_response_length=4 {KEY}.tool_response_truncate_side={side}"
    batch = play([call("act", how="abcdefgh"), call("act", how="abcd"), "."], f"{TOOLS} {changes}")
    assert heard(batch) == [reply, "abcd"]
    assert counts(batch) == {"tool_calls": 2, "shortened_replies": 1}


def test_a_reply_that_fits_is_heard_whole(play):
    batch = play([call("act", how="long 419"), "."], f"{TOOLS} data.max_response_length=1000")
    assert heard(batch) == [long_text(419)] and counts(batch) == {"tool_calls": 1}
    assert long_text(419) in play.words.decode(batch.response(0))


@pytest.mark.parametrize(("changes", "reserve"), [("", 1 / 4), (f"{KEY}.max_turn_length=200", 0)])
def test_replies_that_do_not_fit_are_cut_to_leave_room_for_an_answer(play, changes, reserve):
    said = "".join(call("act", how=how) for how in ("long 3000000", "short", "long 5000"))
    batch = play([said, "Done."], f"{TOOLS} data.max_response_length=2000 {changes}")
    huge, short, long = heard(batch)
    assert (
        short == "short" and "(truncated)" in huge and huge in play.words.decode(batch.response(0))
    )
    assert long.startswith(long_text(300)) and long.endswith(long_text(5000)[-300:])
    assert counts(batch) == {"tool_calls": 3, "shortened_replies": 2} and not batch.truncated

    remaining = 2000 - len(play.words(said).input_ids) - 1
    left_for_the_model = remaining - int((~batch.mask).sum())
    assert 0 <= left_for_the_model - (reserve * remaining or 200) < 10


def test_a_reply_within_a_stated_limit_is_not_cut_further(play):
    batch = play(
        [call("act", how="long 5000"), "."], f"{TOOLS} {KEY}.max_tool_response_length=9000"
    )
    assert batch.truncated and heard(batch) == [] and counts(batch) == {"tool_calls": 1}


ONLY_THE_LAST_REPLY = CHATML.replace(
    "{{ m.content }}", "{{ m.content if m.role != 'tool' or loop.last }}"
)


@pytest.mark.parametrize("template", [CHATML, ONLY_THE_LAST_REPLY], ids=["all", "last"])
def test_all_calls_of_a_turn_are_made_and_heard(play, template):
    said = "".join(call("add", a=7000, b=b) for b in range(20))
    batch = play([said, "."], f"{TOOLS} data.max_response_length=2000", template)
    assert counts(batch) == {"tool_calls": 20}
    between = play.words.decode(batch.response_ids[~batch.mask])
    assert re.findall(r"\d+", between) == [str(7000 + b) for b in range(20)]


def test_the_mistakes_of_the_last_turn_are_counted(play):
    said = f"<tool_call>[1]</tool_call>{call('sqrt', x=1)}"
    batch = play([said], f"{TOOLS} {KEY}.max_assistant_turns=1")
    assert counts(batch) == {"malformed_calls": 1, "unknown_tools": 1}


def test_a_template_that_cannot_show_the_tools_is_refused(play):
    no_system_role = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(ConfigError, match="would not be told of its tools"):
        play([], template=no_system_role)


@pytest.mark.parametrize(
    ("limit", "turns", "truncated"),
    [
        (f"{KEY}.max_assistant_turns=2", 2, False),
        (f"{KEY}.max_user_turns=2", 3, False),
        ("data.max_response_length=55", 1, True),  # no room for the reply
        ("data.max_response_length=80", 2, True),  # the second turn is cut off
    ],
)
def test_limits(play, limit, turns, truncated):
    batch = play([call("add", a=1, b=2)] * 9, f"{TOOLS} {limit}")
    assert [m["role"] for m in batch.messages[0]] == (["assistant", "tool"] * turns)[:-1]
    assert batch.truncated == truncated and batch.mask[0, -1]
    assert batch.lengths <= play.setup.config.data.max_response_length


def test_a_rule_does_not_see_what_a_tool_said(play):
    rows, rules = (
        [tiny.row("Hi", "18", "gsm8k")],
        f"{TOOLS} reward.custom_reward_function.path=null",
    )
    echo = call("act", how="#### 18").replace("#", "\\u0023")
    assert play([echo, "No idea."], rules, rows=rows).scores == 0
    assert play([echo, "#### 18"], rules, rows=rows).scores == 1


def test_an_environment_needs_no_scorer_and_is_closed(play, tmp_path):
    def logged(how, more=""):
        rows = [tiny.row("Hi", how, extra_info={"log": str(tmp_path / "log")})]
        changes = f"""{GAME} {KEY}.environment.name=Logged {KEY}.max_assistant_turns=3
            reward.custom_reward_function.path=null {more}"""
        return play([call("add", a=1, b=2), "abcdef", "b"], changes, rows=rows, n=2)

    batch = logged("play", f"{KEY}.max_turn_length=3")
    assert batch.scores.tolist() == [0.75, 0.75] and batch.messages[0][2]["content"] == "abc"
    assert not logged("play", f"{KEY}.max_turn_length=1").truncated.any()
    assert heard(batch, 0) == heard(batch, 1)  # a group shares its seed
    assert (tmp_path / "log").read_text() == "closed\n" * 4
    assert logged("play", TOOLS).scores.tolist() == [0.5, 0.5]  # the tool answers the first turn
    assert logged("raise").failure == ["error"] * 2
    assert (tmp_path / "log").read_text() == "closed\n" * 8


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (f"{KEY}.enable=true", "needs its function_tool_path"),
        (f"{TOOLS}x", "there is no file"),
        (f"{KEY}.enable=true {KEY}.function_tool_path={harness.SCORERS}", "needs type hints"),
        (f"{GAME} {KEY}.environment.name=Demanding", "'board'"),
        (f"{GAME} model.custom_chat_template={{{{messages[0].content}}}}", "several turns"),
    ],
)
def test_refused_before_any_weights_load(toy, changes, words):
    with pytest.raises(ConfigError, match=words):
        toy.prepare(changes)


@given(
    st.lists(st.sampled_from(["<tool_call>", "</tool_call>", '{"name":', '"add"', "}", "[" * 999]))
)
def test_any_text_parses_to_calls_or_complaints(pieces):
    found = calls_in("".join(pieces), SYNTAXES["hermes"])
    assert bool(found) == ("<tool_call>" in pieces) and len(found) <= pieces.count("<tool_call>")


def test_all_calls_beyond_the_limit_get_one_reply(play):
    batch = play(["<tool_call>" * 5, "."], f"{TOOLS} {KEY}.max_parallel_calls=2")
    assert len(heard(batch)) == 3 and counts(batch) == {"malformed_calls": 2, "surplus_calls": 3}


def test_the_calculator():
    assert [calculate(x) for x in ("(48 + 24) / 3", "0.1 + 0.2", " -2*3")] == ["24", "0.3", "-6"]
    for text in ("__import__('os')", "9**9**9", "'a' * 3", "1+" * 200 + "1"):
        with pytest.raises(ValueError):
            calculate(text)


# Tool classes, and environments with a reset


def tool_file(folder, **changes):
    shutil.copy(USER_CODE, folder / "beside.py")
    parameters = {"type": "object", "properties": {"key": {"type": "string"}}}
    schema = {"type": "function", "function": {"name": "lookup", "parameters": parameters}}
    entry = {"class_name": "beside.Lookup", "tool_schema": schema}
    entry["config"] = {"type": "native", "log": str(folder / "log")}
    (folder / "tools.yaml").write_text(yaml.safe_dump({"tools": [entry | changes]}))
    return f"{KEY}.enable=true {KEY}.tool_config_path={folder}/tools.yaml"


@pytest.mark.parametrize("isolation", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_verls_tool_classes(play, tmp_path, isolation):
    (tmp_path / "scorer.py").write_text(
        "def compute_score(extra_info): return {'score': 7, 'got': extra_info['tool_rewards']}"
    )
    changes = f"""{tool_file(tmp_path)} {KEY}.isolation={isolation}
        reward.custom_reward_function.path={tmp_path}/scorer.py"""
    extra_info = {"tools_kwargs": {"lookup": {"create_kwargs": {"table": {"a": "found"}}}}}
    script = [call("lookup", key="a"), call("lookup", key="b"), "done"]
    batch = play(script, changes, QWEN3, [tiny.row("Hi", extra_info=extra_info)])
    play.setup.interaction.close()
    assert heard(batch) == ["found", "Error: KeyError: 'b'"]
    assert counts(batch) == {"tool_calls": 2, "errors": 1}
    assert (tmp_path / "log").read_text() == "create execute release " * 2
    assert batch.scores == 7 and batch.info == [{"got": [0.25, 0]}]
    assert '"name": "lookup"' in play.words.decode(batch.prompts[0].ids)


def test_a_tool_class_earns_its_reward_in_the_last_turn(play, tmp_path):
    extra_info = {"tools_kwargs": {"lookup": {"create_kwargs": {"table": {"a": "found"}}}}}
    changes = f"{tool_file(tmp_path)} {KEY}.max_assistant_turns=1"
    batch = play([call("lookup", key="a")], changes, QWEN3, [tiny.row("Hi", extra_info=extra_info)])
    assert batch.tool_rewards == [[0.25]] and counts(batch) == {"tool_calls": 1}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"class_name": "beside.Absent"}, "has no class Absent"),
        ({"class_name": "absent.Lookup"}, "absent"),
        ({"class_name": None}, "needs a class_name"),
        ({"config": {"type": "mcp"}}, "Only native"),
        ({"tool_schema": None}, "needs a tool_schema"),
    ],
)
def test_a_bad_tool_file_is_refused(toy, tmp_path, changes, words):
    with pytest.raises(ConfigError, match=f"tool_config_path: tool 1 of .*{words}"):
        toy.prepare(tool_file(tmp_path, **changes))


def environment(name, resets="null"):
    key = f"{KEY}.environment"
    return f"{KEY}.enable=true {key}.path={USER_CODE} {key}.name={name} {key}.call_reset={resets}"


@pytest.mark.parametrize("isolation", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_an_environment_in_trls_form(play, isolation):
    rows = [tiny.row("Count.", target=5, unit="twos")]
    changes = f"{environment('Counter')} reward.custom_reward_function.name=constant"
    changes += f" {KEY}.isolation={isolation}"
    script = [call("increase", by=2), call("increase", by=3), "done"]
    batch = play(script, changes, QWEN3, rows, n=2)
    play.setup.interaction.close()
    prompt = play.words.decode(batch.prompts[1].ids)
    assert "user\nCount. Reach 5 in twos.<|im_end|>" in prompt
    assert '"name": "increase"' in prompt and "get_reward" not in prompt and "reset" not in prompt
    assert heard(batch, 1) == ["2", "5"] and batch.scores.tolist() == [3.7, 3.7]
    assert play(script[1:], changes, QWEN3, rows).scores == 0.7
    play.setup.interaction.close()


def test_reset_is_checked_and_can_be_turned_off(play):
    with pytest.raises(ConfigError, match="row 1, reset gave .* different .*call_reset=false"):
        play(["done"], environment("Fickle"), QWEN3, n=2)
    with pytest.raises(ConfigError, match="reset takes target, which is no column.*call_reset"):
        play([], environment("Counter"), QWEN3)
    batch = play(["1"] * 9, environment("Opened", False) + f" {KEY}.max_assistant_turns=1")
    assert batch.prompts[0].messages[0]["content"] == "Hi"


def test_get_reward_beside_step_and_reset_is_never_guessed_at(play):
    changes = f"{GAME} reward.custom_reward_function.path=null {KEY}.environment.name="
    with pytest.raises(ConfigError, match="call_reset: Rewarding has reset, step and get_reward"):
        play([], f"{changes}Rewarding")
    assert play(["."], f"{changes}Rewarding {KEY}.environment.call_reset=true").scores == 11
    assert play(["."], f"{changes}Rewarding {KEY}.environment.call_reset=false").scores == 1
    helped = play(["."], f"{changes}Helped")
    assert helped.scores == 1 and helped.prompts[0].messages[0]["content"] == "Hi Go."


@pytest.mark.parametrize("estimator", ["grpo", pytest.param("remax", marks=pytest.mark.slow)])
def test_training_on_what_a_reset_has_opened(toy, estimator):
    run = toy.train(toy.game, environment("Opened"), f"algorithm.adv_estimator={estimator}")
    assert all(sample["input"].removesuffix("a:")[-1].isdigit() for sample in run.rollouts(1))
    if estimator == "grpo":
        assert_replays(run)


# Real training


@pytest.fixture(scope="module")
def runs(toy):
    with_tools = f"{toy.caller} {TOOLS} {toy.game}"
    kl = "actor.use_kl_loss=true actor.kl_loss_coef=0.3"
    jobs = {
        "grpo": f"{with_tools} {kl} actor.entropy_coeff=0.1",
        "ppo": f"{toy.ppo} {toy.game} actor.ppo_max_token_len_per_gpu=60",
    }
    return toy.launch(2, jobs)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
@pytest.mark.slow
def test_two_ranks_replay(runs, name):
    samples = runs[name].rollouts(1)
    assert len({len(sample["messages"]) for sample in samples}) >= 3
    assert any(0 in sample["response_mask"] for sample in samples)
    assert_replays(runs[name])


@pytest.mark.slow
def test_calls_are_counted_in_the_metrics(runs):
    for kind in ("tool_calls", "malformed_calls"):
        assert sum(runs["grpo"].series(f"multi_turn/{kind}")) > 0


@pytest.mark.slow
def test_conversations_do_not_depend_on_the_ranks(toy, runs):
    alone = toy.train(toy.ppo, toy.game, "trainer.total_training_steps=1")
    assert [s["messages"] for s in alone.rollouts(1)] == [
        s["messages"] for s in runs["ppo"].rollouts(1)
    ]


@pytest.mark.slow
def test_resuming_is_exact_with_an_environment_a_teacher_and_dynamic_sampling(toy):
    changes = f"""{toy.ppo} {toy.game} {toy.teacher} algorithm.filter_groups.enable=true
        data.gen_batch_size=3 trainer.save_freq=1"""
    unbroken = toy.train(changes)
    resumed = toy.train(changes, folder=toy.train(changes, "trainer.total_training_steps=1").folder)
    harness.assert_same_tensors(resumed.state(), unbroken.state())
    assert resumed.untimed_metrics() == unbroken.untimed_metrics()
    assert min(unbroken.series("train/num_gen_batches")) >= 2
