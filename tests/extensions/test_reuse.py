"""skip.rollout saves a step's samples, and later runs train on them."""

import harness
import pytest

from picoverl.errors import ConfigError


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
        intact = path.read_bytes()
        path.write_bytes(intact[:-3] + b"abc")
        with pytest.raises(ConfigError, match="skip.rollout.dump_dir: .* is damaged"):
            toy.train(changes)
        path.write_bytes(intact)


def test_the_steps_must_be_listed(toy):
    with pytest.raises(ConfigError, match="needs skip.rollout.steps"):
        toy.prepare("skip.rollout.enable=true")
