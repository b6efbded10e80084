"""Stop strings, prefill, tool classes, environments that reset, and saved rollouts."""

import json
import shutil

import harness
import pytest
import tiny
import yaml
from conversations import KEY, QWEN3, call, counts, heard
from replay import assert_replays

from picoverl.errors import ConfigError

OWN = harness.ROOT / "tests/own_code.py"
STOPS = ["a", "z1", "q", "7", "x:", "o", "4"]


def assert_ends_at_stop_strings(stopped, free):
    """`free` is the same run without them."""
    words, was_cut = tiny.tokenizer(), 0
    for sample, whole in zip(stopped.rollouts(1), free.rollouts(1), strict=True):
        ids = whole["response_ids"]
        texts = (words.decode([x for x in ids[:n] if x < len(words)]) for n in range(len(ids) + 1))
        ends = [n for n, text in enumerate(texts) if any(stop in text for stop in STOPS)]
        assert sample["response_ids"] == ids[: min(ends, default=None)]
        assert sample["finish_reason"] == ("stop" if ends else whole["finish_reason"])
        was_cut += bool(ends)
    assert 2 <= was_cut < 12


def test_a_turn_ends_on_the_token_that_completes_a_stop_string(toy):
    stopped = toy.train(f"rollout.stop={json.dumps(STOPS, separators=',:')}")
    assert_ends_at_stop_strings(stopped, toy.train())
    assert_replays(stopped)
    with pytest.raises(ConfigError, match="rollout.stop holds an empty text"):
        toy.prepare('rollout.stop=[""]')


def test_a_stop_string_may_span_tokens_and_end_inside_one():
    import torch

    import rollout
    from picoverl.engines.stop_strings import StopStrings

    words = tiny.tokenizer()
    ids = torch.tensor(words("xy ab cd", add_special_tokens=False)["input_ids"])
    response = rollout.Response(ids, torch.zeros(len(ids)), True)
    cut = StopStrings(["y a"], words).cut(response, rollout.Conversation(None, 0, 9))
    assert words.decode(cut.ids) == "xy ab" and not cut.truncated


def test_prefill(toy, tmp_path, capsys):
    begun = [{"role": "user", "content": "1+"}, {"role": "assistant", "content": "it is"}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row(begun), tiny.row("2+")] * 2)

    def prompts(changes):
        run = toy.train(f"data.train_files={rows} trainer.total_training_steps=1", changes)
        return {tiny.tokenizer().decode(each["prompt_ids"]) for each in run.rollouts(1)}

    assert prompts("data.continue_final_message=true") == {"<s>u:1+<end>a:it is", "<s>u:2+<end>a:"}
    assert "continue_final_message" not in "".join(capsys.readouterr())
    assert "<s>u:1+<end>a:it is<end>a:" in prompts("")
    assert "data.continue_final_message" in "".join(capsys.readouterr())


def tool_file(folder, **changes):
    shutil.copy(OWN, folder / "beside.py")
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


def environment(name, resets=True):
    key = f"{KEY}.environment"
    return f"{KEY}.enable=true {key}.path={OWN} {key}.name={name} {key}.call_reset={resets}"


def test_an_environment_in_trls_form(play):
    rows = [tiny.row("Count.", target=5, unit="twos")]
    changes = f"{environment('Counter')} reward.custom_reward_function.name=constant"
    script = [call("increase", by=2), call("increase", by=3), "done"]
    batch = play(script, changes, QWEN3, rows, n=2)
    prompt = play.words.decode(batch.prompts[1].ids)
    assert "user\nCount. Reach 5 in twos.<|im_end|>" in prompt
    assert '"name": "increase"' in prompt and "get_reward" not in prompt and "reset" not in prompt
    assert heard(batch, 1) == ["2", "5"] and batch.scores.tolist() == [3.7, 3.7]
    assert play(script[1:], changes, QWEN3, rows).scores == 0.7


def test_reset_is_checked_and_is_not_called_unasked(toy, play, capsys):
    with pytest.raises(RuntimeError, match="row 1, reset gave the samples of one group different"):
        play(["done"], environment("Fickle"), QWEN3, n=2)
    with pytest.raises(ConfigError, match="reset takes target, which is no column"):
        play([], environment("Counter"), QWEN3)
    batch = play(["1"] * 9, environment("Opened", False) + f" {KEY}.max_assistant_turns=1")
    assert batch.prompts[0].messages[0]["content"] == "Hi"
    assert "only rollout.multi_turn.environment.call_reset calls" in capsys.readouterr().err


@pytest.mark.parametrize("estimator", ["grpo", "remax"])
def test_training_on_what_a_reset_has_opened(toy, estimator):
    run = toy.train(toy.game, environment("Opened"), f"algorithm.adv_estimator={estimator}")
    assert all(sample["input"].removesuffix("a:")[-1].isdigit() for sample in run.rollouts(1))
    if estimator == "grpo":
        assert_replays(run)


def reusing(folder, steps, key="skip.rollout"):
    return f"{key}.enable=true {key}.dump_dir={folder} {key}.steps={steps}"


@pytest.mark.parametrize("has_turns", [False, True])
def test_saved_rollouts_make_the_same_run(toy, tmp_path, has_turns):
    changes = f"{toy.game * has_turns} trainer.total_training_steps=3"
    first = toy.train(changes, reusing(tmp_path, "[1,2]"))
    second = toy.train(changes, reusing(tmp_path, "[1,2]", "skip.rollout_tq"))
    assert first.series("skip/loaded") == [0, 0, 0] and second.series("skip/loaded") == [1, 1, 0]
    assert second.responses(3) == first.responses(3)
    assert harness.relative_error(second.state(), first.state()) < 1e-6


def test_loaded_rollouts_bring_their_prompts_and_are_scored_afresh(toy, tmp_path):
    saved = toy.train(reusing(tmp_path, "[2,4]"), "trainer.total_training_steps=4")
    other = """trainer.seed=9 reward.custom_reward_function.name=digits rollout.temperature=0.3
        rollout.max_logprob_gap=0.001 skip.rollout.action=repeat trainer.total_training_steps=5"""
    run = toy.train(reusing(tmp_path, "[1,2,3,4,5]"), other)
    for step, source in enumerate([2, 2, 2, 4, 4], start=1):
        for new, old in zip(run.rollouts(step), saved.rollouts(source), strict=True):
            assert all(new[key] == old[key] for key in ("prompt_ids", "response_ids", "gts"))
            assert new["score"] == sum(map(str.isdigit, new["output"])) / 8


def test_a_damaged_dump_is_refused(toy, tmp_path):
    changes = f"{reusing(tmp_path, '[1]')} trainer.total_training_steps=1"
    toy.train(changes)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    for path in files:
        whole = path.read_bytes()
        path.write_bytes(whole[:-3] + b"abc")
        with pytest.raises(ConfigError, match="skip.rollout.dump_dir: .* is damaged"):
            toy.train(changes)
        path.write_bytes(whole)
    with pytest.raises(ConfigError, match="needs skip.rollout.steps"):
        toy.prepare("skip.rollout.enable=true")
