"""skip.rollout saves a step's samples, and later runs train on them."""

import shutil
from pathlib import Path

import harness
import pytest
import tiny
from async_runs import resumed_from

from picoverl.errors import ConfigError

ENVIRONMENT = "rollout.multi_turn.environment"


def reusing(folder, steps, key="skip.rollout"):
    return f"{key}.enable=true {key}.dump_dir={folder} {key}.steps={steps}"


@pytest.mark.parametrize("has_turns", [False, True])
def test_saved_rollouts_make_the_same_run(toy, tmp_path, has_turns):
    changes = "trainer.total_training_steps=3"
    if has_turns:
        changes += f" {toy.game}"
    first = toy.train(changes, reusing(tmp_path, "[1,2]"))
    second = toy.train(changes, reusing(tmp_path, "[1,2]", "skip.rollout_tq"))
    assert first.series("skip/loaded") == [0, 0, 0] and second.series("skip/loaded") == [1, 1, 0]
    assert second.responses(3) == first.responses(3)
    assert harness.relative_error(second.state(), first.state()) < 1e-6


def test_loaded_rollouts_bring_their_prompts_and_are_scored_afresh(toy, tmp_path):
    saved = toy.train(reusing(tmp_path, "[2,4]"), "trainer.total_training_steps=4")
    moved = shutil.copy(toy.data, tmp_path / "moved.jsonl")
    other = f"""reward.custom_reward_function.name=digits data.train_files={moved}
        rollout.max_logprob_gap=0.001 skip.rollout.action=repeat trainer.total_training_steps=5"""
    run = toy.train(reusing(tmp_path, "[1,2,3,4,5]"), other)
    for step, source in enumerate([2, 2, 2, 4, 4], start=1):
        for new, old in zip(run.rollouts(step), saved.rollouts(source), strict=True):
            assert all(new[key] == old[key] for key in ("prompt_ids", "response_ids", "gts"))
            assert new["score"] == sum(map(str.isdigit, new["output"])) / 8
            assert new["origin"] == old["origin"].replace(str(toy.data), str(moved))


def other_runs(toy, folder):
    """Return overrides, by name, under which a run would draw other samples."""
    answers = [row | {"reward_model": {"ground_truth": "7"}} for row in tiny.prompts()]
    return {
        "data": f"data.train_files={tiny.write_rows(folder / 'rows.jsonl', tiny.prompts(20)[8:])}",
        "answers": f"data.train_files={tiny.write_rows(folder / 'answers.jsonl', answers)}",
        "model": f"model.path={tiny.save(folder / 'model', tiny.model(seed=3))}",
        "adapter": f"model.lora_adapter_path={toy.adapter}",
        "seed": "trainer.seed=9 data.seed=0",
        "temperature": "rollout.temperature=0.3",
        "stop": "rollout.stop=[a,e]",
        "system prompt": "data.system_prompt=hi",
        "environment": f"{toy.game} data.max_response_length=12",
    }


OTHERS = ["data", "answers", "model", "adapter", "seed", "temperature", "stop", "system prompt"]


@pytest.mark.parametrize("name", harness.cases([*OTHERS, "environment"], ["data", "temperature"]))
def test_another_run_in_the_default_folder_draws_its_own_samples(toy, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    one_step, other = "trainer.total_training_steps=1", other_runs(toy, tmp_path)[name]
    changes = f"{one_step} skip.rollout.enable=true skip.rollout.steps=[1]"
    toy.train(changes)
    run = toy.train(changes, other, "skip.rollout.action=repeat")
    assert run.series("skip/loaded") == [0]
    assert run.rollouts(1) == toy.train(one_step, other).rollouts(1)
    assert len(list(tmp_path.glob(".verl/rollout_dump/*/*/1"))) == 2


@pytest.mark.slow
def test_an_edited_environment_plays_afresh_and_a_moved_one_does_not(toy, tmp_path):
    def loaded(file, text):
        (tmp_path / file).write_text(text)
        game = f"{toy.game} {ENVIRONMENT}.path={tmp_path / file} {ENVIRONMENT}.name=Rewarding"
        game += f" {ENVIRONMENT}.call_reset=true"
        return toy.train(game, reusing(tmp_path, "[1]")).series("skip/loaded")[0]

    text = (harness.ROOT / "tests/environments.py").read_text()
    assert loaded("first_game.py", text) == 0
    assert loaded("moved_game.py", text) == 1
    assert loaded("first_game.py", text.replace("return 10.0", "return 5.0")) == 0


@pytest.mark.slow
def test_a_failed_conversation_stays_failed_and_a_failed_scorer_tries_again(toy, tmp_path):
    changes = f"{toy.game} {ENVIRONMENT}.name=Unreliable {reusing(tmp_path, '[1,2]')}"
    scorer = tmp_path / "flaky.py"
    scorer.write_text("def compute_score(solution_str):\n    return 1 / (len(solution_str) % 2)\n")
    flaky = f"""reward.custom_reward_function.path={scorer} reward.error_score=0
        reward.max_retries=0 trainer.total_training_steps=1"""
    toy.train(changes, flaky)
    run, plain = toy.train(changes), toy.train(changes, "skip.rollout.enable=false")
    assert run.series("skip/loaded") == [1, 0]
    scores = [sample["score"] for sample in run.rollouts(1)]
    assert None in scores and scores == [sample["score"] for sample in plain.rollouts(1)]
    assert "ZeroDivision" not in "".join(map(Path.read_text, tmp_path.rglob("stateful.json")))


@pytest.mark.slow
def test_under_dynamic_sampling_the_scorer_chooses_the_groups(toy, tmp_path):
    changes = f"{reusing(tmp_path, '[1,2]')} algorithm.filter_groups.enable=true"
    first, second = toy.train(changes), toy.train(changes)
    assert second.series("skip/loaded") == [1, 1] and second.responses(2) == first.responses(2)
    other = toy.train(changes, "reward.custom_reward_function.name=digits")
    assert other.series("skip/loaded") == [0, 0]


@pytest.mark.slow
def test_a_dump_of_other_prompts_than_are_due_is_neither_used_nor_replaced(toy, tmp_path):
    toy.train(reusing(tmp_path, "[2]"))
    (dump,) = tmp_path.rglob("2/dump.json")
    before = dump.read_text()
    narrow = toy.train("data.train_batch_size=2 actor.ppo_mini_batch_size=2 trainer.save_freq=1")
    run = toy.train(reusing(tmp_path, "[2]"), resumed_from(narrow, 1))
    assert run.series("skip/loaded") == [0] and dump.read_text() == before


def test_a_damaged_dump_is_refused(toy, tmp_path):
    changes = f"{reusing(tmp_path, '[1]')} trainer.total_training_steps=1"
    toy.train(changes)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    for path in files:
        intact = path.read_bytes()
        path.write_bytes(intact[:-3] + b"abc")
        with pytest.raises(ConfigError, match="skip.rollout.dump_dir: .* is damaged"):
            toy.train(changes)
        path.write_bytes(intact)


def test_the_steps_must_be_listed(toy):
    with pytest.raises(ConfigError, match="needs skip.rollout.steps"):
        toy.prepare("skip.rollout.enable=true")
