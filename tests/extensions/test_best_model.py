"""trainer.metric_for_best_model keeps the model of the best validation in best/."""

import json
import shutil

import harness
import pytest
import tiny
from safetensors.torch import load_file

import train_ppo
from picoverl.errors import ConfigError
from picoverl.extensions import best_model

MEAN = "val-core/toy/reward/mean@1"


def validating(toy):
    return f"data.val_files={toy.data} trainer.test_freq=1 actor.optim.lr=1e-2"


def best_of(folder):
    return json.loads((folder / "best/best.json").read_text())


def weights(model):
    return load_file(next(model.glob("*.safetensors")))


@pytest.mark.parametrize("greater_is_better", harness.cases([True, False], quick=[False]))
def test_the_best_model_is_kept_across_a_resume(toy, greater_is_better):
    changes = f"""{validating(toy)} trainer.save_freq=1 trainer.metric_for_best_model={MEAN}
        trainer.greater_is_better={greater_is_better}"""
    folder = toy.folder()
    for steps in (2, 4):
        run = toy.train(changes, f"trainer.total_training_steps={steps}", folder=folder)
    means = run.series(MEAN)
    assert len(means) == 5
    step = means.index(max(means) if greater_is_better else min(means))
    assert best_of(folder) == {"step": step, "value": means[step]}
    assert not (folder / "earlier").exists()

    expected = toy.model
    if step > 0:
        expected = toy.train(validating(toy), f"trainer.total_training_steps={step}").folder / "hf"
    harness.assert_same_tensors(weights(folder / "best"), weights(expected))


@pytest.mark.slow
def test_a_tie_goes_to_the_earliest_and_a_second_job_archives_the_best_model(toy):
    changes = f"""{validating(toy)} reward.custom_reward_function.name=constant
        trainer.metric_for_best_model={MEAN}"""
    folder = toy.train(changes).folder
    assert best_of(folder) == {"step": 0, "value": pytest.approx(0.7)}

    toy.train(changes, "reward.custom_reward_function.reward_kwargs.value=0.2", folder=folder)
    assert best_of(folder) == {"step": 0, "value": pytest.approx(0.2)}
    (archived,) = folder.glob("earlier/*/best")
    assert best_of(archived.parent) == {"step": 0, "value": pytest.approx(0.7)}


def test_an_unknown_metric_is_refused(toy):
    with pytest.raises(ConfigError, match=f"metric_for_best_model: .*It has .*{MEAN}"):
        toy.train(validating(toy), "trainer.metric_for_best_model=accuracy")


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (MEAN, True),
        ("val-core/loss/reward/mean@1", True),
        ("val-aux/openai/gsm8k/pass@1", True),
        ("val-aux/toy/acc/mean@1", True),
        ("val-aux/toy/teacher_kl/mean@1", False),
        ("val-aux/reward/length/mean@1", None),
        ("val-aux/toy/reward_hacks/mean@1", None),
    ],
)
def test_the_direction_follows_from_the_name_or_is_asked_for(toy, metric, expected):
    changes = f"{validating(toy)} trainer.metric_for_best_model={metric}"
    assert best_model.greater_is_better(toy.command(changes).config.trainer) is expected
    if expected is None:
        with pytest.raises(ConfigError, match="Set trainer.greater_is_better"):
            toy.prepare(changes)


def test_a_metric_for_another_number_of_samples_is_refused_early(toy):
    with pytest.raises(ConfigError, match="Use val-core/toy/reward/mean@4"):
        toy.prepare(choosing(toy), "rollout.val_kwargs.n=4")


def test_the_best_model_of_sft_has_the_lowest_loss(toy, tmp_path):
    messages = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]
    data = tiny.write_rows(tmp_path / "sft.jsonl", [{"messages": messages}] * 4)
    run = toy.train(f"""data.messages_key=messages data.train_files={data} data.val_files={data}
        actor.optim.lr=1e-2 trainer.metric_for_best_model=val/loss""")
    first, last = run.series("val/loss")
    assert last < first and best_of(run.folder) == {"step": 2, "value": last}
    harness.assert_same_tensors(weights(run.folder / "best"), weights(run.folder / "hf"))


# A resume


def choosing(toy):
    return f"{validating(toy)} trainer.metric_for_best_model={MEAN}"


class Scripted:
    """A run whose validation at step i has the score `values[i]` plus its rows' ground truth."""

    def __init__(self, toy, root, values, monkeypatch):
        self.toy, self.folder = toy, root / "run"
        self.scorer, self.data = root / "scorer.py", root / "val.jsonl"
        self.scorer.write_text(SCRIPTED)
        self.write_rows(0)
        validate = train_ppo.Trainer.validate

        def scripted(trainer, prompts, step):
            monkeypatch.setenv("VALUE", str(values[step]))
            validate(trainer, prompts, step)
            monkeypatch.delenv("VALUE")

        monkeypatch.setattr(train_ppo.Trainer, "validate", scripted)

    def write_rows(self, offset):
        rows = tiny.prompts()[:2]
        for index, row in enumerate(rows):
            row["reward_model"] = {"ground_truth": f"{offset} {index}"}
        tiny.write_rows(self.data, rows)

    def train(self, steps, *changes):
        own = f"""reward.custom_reward_function.path={self.scorer} data.val_files={self.data}
            trainer.save_freq=2 trainer.total_training_steps={steps} data.max_response_length=4"""
        return self.toy.train(choosing(self.toy), own, *changes, folder=self.folder)

    def set_aside(self):
        return [best_of(path.parent)["step"] for path in self.folder.glob("earlier/*/best")]


SCRIPTED = """
import os, zlib

def compute_score(solution_str, ground_truth, **_):
    if "VALUE" not in os.environ:
        return zlib.crc32(solution_str.encode()) % 100 / 100
    offset, index = map(int, ground_truth.split())
    if os.environ["VALUE"] == "fail" and index == 0:
        raise KeyError("the judge is down")
    return offset + float(os.environ["VALUE"].replace("fail", "100"))
"""
CHANGES = {
    "rows": "",
    "scorer": "",
    "arguments": "reward.custom_reward_function.reward_kwargs.strict=true",
    "sampling": "rollout.val_kwargs.temperature=0.5",
    "length": "data.max_response_length=5",
    "metric": "trainer.metric_for_best_model=val-aux/toy/reward/ci95_low",
}


@pytest.mark.parametrize("name", harness.cases(CHANGES, quick=["rows"]))
def test_after_a_change_of_validation_only_the_new_ones_compete(toy, tmp_path, monkeypatch, name):
    run = Scripted(toy, tmp_path, [7, 9, 8, 3, 2], monkeypatch)
    run.train(2)
    if name == "rows":
        run.write_rows(-1)
    if name == "scorer":
        run.scorer.write_text(SCRIPTED.replace("offset + ", "offset - 1 + "))
    run.train(4, CHANGES[name])
    assert best_of(run.folder) == {"step": 3, "value": 2 if name in ("rows", "scorer") else 3}
    assert run.set_aside() == [1]


@pytest.mark.slow
def test_moved_files_and_other_limits_change_no_validation(toy, tmp_path, monkeypatch):
    run = Scripted(toy, tmp_path, [7, 9, 8, 3, 2], monkeypatch)
    run.train(2, "reward.custom_reward_function.reward_kwargs.api_key=first-key-0123")
    run.data = run.data.rename(tmp_path / "moved.jsonl")
    run.scorer = run.scorer.rename(tmp_path / "moved.py")
    changes = "reward.custom_reward_function.reward_kwargs.api_key=other-key-4567"
    run.train(4, changes, "reward.max_retries=1 actor.optim.lr=1e-3")
    assert best_of(run.folder) == {"step": 1, "value": 9} and run.set_aside() == []


@pytest.mark.slow
def test_another_direction_starts_afresh(toy, tmp_path, monkeypatch):
    run = Scripted(toy, tmp_path, [1, 2, 1, 4, 3], monkeypatch)
    run.train(2)
    run.train(4, "trainer.greater_is_better=false")
    assert best_of(run.folder) == {"step": 4, "value": 3} and run.set_aside() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("changes", ["actor.optim.lr=0.1", "trainer.metric_for_best_model=null"])
def test_a_model_of_abandoned_steps_is_not_the_best(toy, tmp_path, monkeypatch, changes):
    values = [1, 5, 2, 9, "kill"]
    run = Scripted(toy, tmp_path, values, monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(Exception, match="kill"):
        patch.setattr("picoverl.run.failures._save", lambda *_: None)  # as under kill -9
        run.train(4, "reward.max_retries=0")
    monkeypatch.delenv("VALUE")
    assert best_of(run.folder)["step"] == 3

    values[3:] = [3, 4]
    run.train(4, changes)
    assert best_of(run.folder) == {"step": 1, "value": 5} and run.set_aside() == [3]
    assert not (run.folder / "previous_best").exists()
    run.folder, chosen = tmp_path / "short", run.folder / "best"
    harness.assert_same_tensors(weights(chosen), weights(run.train(1).folder / "hf"))


def test_a_validation_with_unscored_samples_does_not_win(toy, tmp_path, monkeypatch):
    run = Scripted(toy, tmp_path, [1, "fail", 2], monkeypatch)
    trained = run.train(2, "reward.reward_manager.name=rate_limited reward.max_retries=0")
    assert trained.series(MEAN) == [1, 100, 2]
    assert best_of(run.folder) == {"step": 2, "value": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "step"), [("", 1), ("rollout.val_kwargs.temperature=0.5", 3)])
def test_the_best_model_of_the_release_competes(toy, tmp_path, monkeypatch, changes, step):
    run = Scripted(toy, tmp_path, [7, 9, 8, 3, 2], monkeypatch)
    run.train(2, "trainer.greater_is_better=true")
    for name in ("history.json", "best/criterion.json"):
        (run.folder / name).unlink()
    run.train(4, changes)
    assert best_of(run.folder)["step"] == step


@pytest.mark.slow
def test_a_branch_has_its_own_best_model(toy, tmp_path, monkeypatch):
    run = Scripted(toy, tmp_path, [7, 9, 8, 3, 2], monkeypatch)
    parent = run.train(2).folder
    run.folder = tmp_path / "branch"
    shutil.copytree(parent / "best", run.folder / "best")
    run.train(4, f"trainer.resume_mode=resume_path trainer.resume_from_path={parent}/global_step_2")
    assert best_of(run.folder) == {"step": 2, "value": 8} and best_of(parent)["step"] == 1
