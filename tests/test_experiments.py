"""`picoverl eval`, how validation samples, and training from Python."""

import json
import sys

import harness
import pytest
import scorers
import tiny
import torch

import algos
import config
import data
import picoverl
import train_ppo
from picoverl.compose import ConfigError

MEAN = "val-core/toy/reward/mean@1"


def validating(toy):
    return f"data.val_files={toy.data} trainer.test_freq=1 actor.optim.lr=1e-2"


def modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_eval_of_a_run_a_checkpoint_and_a_model(toy, evaluated):
    run = toy.train(validating(toy), "trainer.save_freq=1")
    means, before = run.series(MEAN), modification_times(run.folder)
    assert len(set(means)) == 3
    assert evaluated(run.folder)[MEAN] == means[2]
    assert evaluated(run.folder / "global_step_1")[MEAN] == means[1]
    settings = [word for word in toy.arguments(validating(toy)) if "model.path=" not in word]
    assert evaluated(toy.model, *settings)[MEAN] == means[0]
    assert "val-core/toy/reward/mean@2" in evaluated(run.folder, "rollout.val_kwargs.n=2")
    assert modification_times(run.folder) == before


@pytest.mark.parametrize("changes", harness.cases(["", "model.lora_rank=2"], quick=[""]))
def test_a_run_without_a_checkpoint_stands_for_its_export(toy, evaluated, changes):
    run = toy.train(validating(toy), changes)
    first, *_, last = run.series(MEAN)
    assert evaluated(run.folder)[MEAN] == last != first
    again = toy.train(validating(toy), changes, "trainer.val_only=true", folder=run.folder)
    assert again.series(MEAN)[0] == last or again.series(MEAN)[-1] == last
    (run.folder / "hf").rename(run.folder / "elsewhere")
    with pytest.raises(ConfigError, match="no checkpoint and no hf/"):
        evaluated(run.folder)


@pytest.mark.slow
def test_the_eval_command_prints_only_json(toy):
    run = toy.train(validating(toy))
    result = harness.execute([sys.executable, "-m", "picoverl", "eval", str(run.folder)])
    assert json.loads(result.stdout)[MEAN] == run.series(MEAN)[-1]
    assert harness.execute([sys.executable, "-m", "picoverl", "eval", "./absent"]).returncode == 2


@pytest.mark.parametrize(
    ("changes", "temperature"),
    [
        ("n=1", 0),
        ("n=4", 0.8),
        ("do_sample=true", 0.8),
        ("temperature=0.5", 0.5),
        ("n=4 temperature=0", 0),
        ("n=4 do_sample=false", 0),
        ("temperature=0.5 do_sample=false", 0),
    ],
)
def test_when_validation_samples(toy, monkeypatch, changes, temperature):
    temperatures, sample = [], train_ppo.Trainer.sample

    def recording(trainer, prompts, sampling, *arguments):
        temperatures.append(sampling.temperature)
        return sample(trainer, prompts, sampling, *arguments)

    monkeypatch.setattr(train_ppo.Trainer, "sample", recording)
    settings = [f"rollout.val_kwargs.{change}" for change in changes.split()]
    toy.train(validating(toy), "trainer.val_only=true data.max_response_length=2", *settings)
    assert temperatures == [temperature]


def test_training_from_python_with_objects(toy, tmp_path):
    def score(solution_str, ground_truth):
        return scorers.compute_score("", solution_str, ground_truth)

    class First:
        def sample(self, step, size):
            return range(size)

    pairs = (word.split("=") for word in toy.arguments() if "custom_reward" not in word)
    settings = {key: json.loads(text) if text[0].isdigit() else text for key, text in pairs}
    settings |= {"reward.custom_reward_function": score, "data.train_files": tiny.prompts()}
    expected = toy.train()
    for workers in (0, 1):
        changes = {
            "trainer.default_local_dir": tmp_path / str(workers),
            "trainer.rollout_data_dir": None,
            "reward.num_workers": workers,
        }
        folder = picoverl.train(settings | changes)
        assert folder == tmp_path / str(workers)
        assert harness.Run(folder).untimed_metrics() == expected.untimed_metrics()
    run = harness.Run(picoverl.train(settings | {"data.sampler": First}))
    assert [sample["gts"] for sample in run.rollouts(2)[::3]] == ["0", "1", "2", "flat"]
    with pytest.raises(ConfigError, match="rollout.nn"):
        picoverl.train(settings | {"rollout.nn": 2})
    with pytest.raises(ConfigError, match="rollout.n: only a section"):
        picoverl.train(settings | {"rollout.n": score})


def test_a_batch_by_hand():
    cfg = config.load({"algorithm.adv_estimator": "grpo", "rollout.n": 2})
    prompts, responses = [[1], [1], [2], [2], [1]], [[5, 6], [7], [8], [9], [5]]
    old = [[-1.0, -1.0], [-1.0], [-1.0], [-1.0], [-1.0]]
    batch = data.Batch.from_tokens(prompts, responses, [1, 0, 3, 3, 0], old_log_probs=old)
    assert batch.group.tolist() == [0, 0, 1, 1, 2] and batch.old_log_probs[1].tolist() == [-1, 0]
    batch = algos.with_advantages(batch, cfg)
    expected = torch.tensor([[1, 1], [-1, 0], [0, 0], [0, 0], [0, 0]]) / 2**0.5
    torch.testing.assert_close(batch.advantages, expected, atol=1e-5, rtol=0)
    log_probs = batch.old_log_probs.clone().requires_grad_()
    algos.actor_loss(batch, {"log_probs": log_probs}, cfg)[0].backward()
    torch.testing.assert_close(log_probs.grad, -expected / 6, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match=r"old_log_probs\[0\] has 1 entries"):
        data.Batch.from_tokens(prompts, responses, [0] * 5, old_log_probs=[[0.0]] * 5)
    with pytest.raises(ValueError, match="scores has 4 entries"):
        data.Batch.from_tokens(prompts, responses, [0] * 4)
