"""What a custom scorer may ask for, and what it may return."""

import harness
import pytest
import tiny
from replay import assert_replays
from scoring_helpers import FUNCTION, OWN, WithTokenRewards, score, user_file

from picoverl.errors import ConfigError


@pytest.fixture(scope="module")
def levels(toy):
    rows = [tiny.row(f"{i}+", str(i), step="a column", extra_info={"n": i}) for i in range(4)]
    for index in (1, 2, 3):
        rows[index]["level"] = index
    return f"data.train_files={tiny.write_rows(toy.root / 'levels.jsonl', rows)} data.shuffle=false"


def test_a_scorer_gets_what_it_names_and_its_text_is_kept(toy, levels):
    folder = toy.folder()
    validating = f"data.val_files={toy.root}/levels.jsonl trainer.validation_data_dir={folder}/val"
    run = toy.train(levels, validating, OWN + "curious", folder=folder)
    lines = [("train", 2, x) for x in run.rollouts(2)]
    lines += [("val", n, x) for n in (0, 2) for x in harness.read_jsonl(folder / f"val/{n}.jsonl")]
    assert len(lines) == 20
    for split, step, line in lines:
        row = line["extra_info"]["n"]
        assert line["origin"].endswith(f"levels.jsonl, row {row + 1}")
        assert line["info"]["remark"] == "fine"
        seen = line["info"]["seen"]
        tokens = [line["prompt_ids"], line["response_ids"]] if split == "train" else seen[2:4]
        assert seen == [
            row or None,
            [{"role": "user", "content": f"{row}+"}],
            *tokens,
            "stop" if tokens[1][-1] in (tiny.EOS, tiny.END) else "length",
            split,
            step,
            ["data_source", "extra_info", "ground_truth", "solution_str"],
        ]


def test_a_parameter_that_is_no_column_is_refused(toy):
    with pytest.raises(ConfigError, match="curious takes level, which is no column"):
        toy.prepare(OWN + "curious")


@pytest.mark.parametrize("method", ["grpo", pytest.param("ppo", marks=pytest.mark.slow)])
def test_token_rewards_reach_the_estimator_and_not_the_score(toy, method):
    run = toy.train(toy.ppo if method == "ppo" else "", OWN + "by_token")
    assert_replays(run, kind=WithTokenRewards)
    assert max(sample["score"] for sample in run.rollouts(1)) < 1


def test_token_rewards_of_another_length_end_the_run(toy):
    with pytest.raises(RuntimeError, match=r"(?s)train.jsonl, row \d+.*token_rewards must be"):
        toy.train(OWN + "too_few")


@pytest.mark.parametrize(("manager", "size", "truths"), [("group", 3, 1), ("batch", 12, 4)])
def test_a_manager_says_which_samples_share_a_call(toy, levels, manager, size, truths):
    run = toy.train(levels, OWN + "ranked", f"reward.reward_manager.name={manager}")
    assert run.series("reward/size/mean") == [size] * 2
    assert run.series("reward/truths/mean") == [truths] * 2


@pytest.mark.parametrize("is_text", [False, True])
def test_trls_function_gets_trls_arguments(toy, tmp_path, is_text):
    def shown(role, text):
        return text if is_text else [{"role": role, "content": text}]

    rows = [{"prompt": shown("user", f"{i}+"), "level": i, "other": 0} for i in range(4)]
    files = f"data.train_files={tiny.write_rows(tmp_path / 'rows.jsonl', rows)} data.shuffle=false"
    for row, line in enumerate(toy.train(files, OWN + "trl_echo").rollouts(2)):
        assert line["info"]["seen"] == [
            shown("user", f"{row // 3}+"),
            shown("assistant", line["output"]),
            line["response_ids"],
            *(row // 3, 1, 3),
            ["log_extra", "log_metric", "other"],
        ]


def test_several_functions_are_summed_by_weight_and_none_leaves_one_out(toy, levels):
    run = toy.train(levels, OWN + "[length,hard_only] reward.reward_weights=[0.5,100]")
    lengths = [len(response) for response in run.responses(1)]
    expected = [length / 2 for length in lengths[:3]]  # the first prompt has no level
    expected += [length / 2 + 100 for length in lengths[3:]]
    assert [sample["score"] for sample in run.rollouts(1)] == expected
    assert run.series("reward/length/mean")[0] == pytest.approx(sum(lengths) / 12)
    assert run.series("reward/hard_only/mean") == [1, 1]
    with pytest.raises(ConfigError, match="reward.reward_weights needs one weight for each"):
        toy.prepare(levels, OWN + "[length,hard_only] reward.reward_weights=[1]")


def test_a_sample_that_a_trl_function_passes_over_is_left_out(toy, levels, capsys):
    run = toy.train(levels, OWN + "hard_only reward.error_score=-5 trainer.total_training_steps=1")
    samples = run.rollouts(1)
    assert [sample["score"] for sample in samples] == [None] * 3 + [1] * 9
    assert not any(any(sample["advantages"]) for sample in samples)
    assert run.series("reward/skipped") == [3] and run.series("reward/errors") == [0]
    assert run.series("critic/score/mean") == [1]
    assert "3 x hard_only returned None" in capsys.readouterr().err


@pytest.mark.slow
def test_beside_a_reward_model_a_trl_functions_none_adds_nothing(toy, levels):
    model = f"reward.reward_model.enable=true reward.reward_model.model_path={toy.critic}"
    run = toy.train(levels, OWN + "hard_only", model, "trainer.total_training_steps=1")
    added = [sample["score"] - sample["parts"]["reward_model"] for sample in run.rollouts(1)]
    assert added == pytest.approx([0] * 3 + [1] * 9)


@pytest.mark.slow
def test_trls_accuracy_reward_may_pass_over_a_solution(toy, tmp_path):
    pytest.importorskip("math_verify")
    pytest.importorskip("trl.rewards")
    code = """
        from trl.rewards import accuracy_reward
        def compute_score(completions, ground_truth):
            return accuracy_reward(completions, solution=ground_truth)
    """
    changes = f"{FUNCTION}.path={user_file(tmp_path, code)} reward.num_workers=1"
    batch = score(toy, [("1", "$1$"), ("1", "no maths here"), ("2", "$1$")], changes)
    assert batch.failure == ["", "skipped", ""]
    assert batch.scored.tolist() == [True, False, True]


def test_without_an_error_score_the_run_saves_and_ends(toy):
    folder = toy.folder()
    with pytest.raises(RuntimeError, match="the judge is down"):
        toy.train(OWN + "down_in_step_two", folder=folder)
    assert (folder / "global_step_1").is_dir()
    run = toy.train(OWN + "down_in_step_two reward.error_score=0", folder=folder)
    assert run.series("reward/errors") == [0, 12]
