"""Around the runs: evaluation, the best model, sweeps, Python, and the report across seeds."""

import json
import statistics
import sys

import harness
import pytest
import scorers
import tiny
import torch
from safetensors.torch import load_file

import algos
import config
import data
import picoverl
import train_ppo
from picoverl.cli import report
from picoverl.cli.evaluate import evaluate
from picoverl.compose import ConfigError

MEAN = "val-core/toy/reward/mean@1"


def validating(toy):
    return f"data.val_files={toy.data} trainer.test_freq=1 actor.optim.lr=1e-2"


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def evaluated(capfd):
    def run(*arguments):
        capfd.readouterr()
        evaluate(list(map(str, arguments)))
        return json.loads(capfd.readouterr().out)

    return run


def test_eval_of_a_run_a_checkpoint_and_a_model(toy, evaluated):
    run = toy.train(validating(toy), "trainer.save_freq=1")
    means, before = run.series(MEAN), contents(run.folder)
    assert len(set(means)) == 3
    assert evaluated(run.folder)[MEAN] == means[2]
    assert evaluated(run.folder / "global_step_1")[MEAN] == means[1]
    settings = [x for x in toy.arguments(validating(toy)) if not x.startswith("model.path")]
    assert evaluated(toy.model, *settings)[MEAN] == means[0]
    assert "val-core/toy/reward/mean@2" in evaluated(run.folder, "rollout.val_kwargs.n=2")
    assert contents(run.folder) == before


@pytest.mark.parametrize("changes", ["", "model.lora_rank=2"])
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
    seen, sample = [], train_ppo.Trainer.sample
    monkeypatch.setattr(train_ppo.Trainer, "sample", lambda *x: seen.append(x[2]) or sample(*x))
    settings = [f"rollout.val_kwargs.{each}" for each in changes.split()]
    toy.train(validating(toy), "trainer.val_only=true data.max_response_length=2", *settings)
    assert [each.temperature for each in seen] == [temperature]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_model_also_across_a_resume(toy, sign):
    best = f"trainer.metric_for_best_model={MEAN} trainer.greater_is_better={sign > 0}"
    changes, folder = f"{validating(toy)} {best} trainer.save_freq=1", toy.folder()
    for steps in (2, 4):
        run = toy.train(changes, f"trainer.total_training_steps={steps}", folder=folder)
    means = run.series(MEAN)
    step = max(range(5), key=lambda each: sign * means[each])
    assert json.loads((folder / "best/best.json").read_text()) == {
        "step": step,
        "value": means[step],
    }
    steps = f"trainer.total_training_steps={step}"
    paths = [
        toy.train(validating(toy), steps).folder / "hf" if step else toy.model,
        folder / "best",
    ]
    harness.assert_same_tensors(*(load_file(next(x.glob("*.safetensors"))) for x in paths))


def test_the_earliest_of_equals_is_best_and_an_unknown_metric_is_refused(toy):
    changes = f"{validating(toy)} reward.custom_reward_function.name=constant"
    run = toy.train(changes, f"trainer.metric_for_best_model={MEAN}")
    assert json.loads((run.folder / "best/best.json").read_text())["step"] == 0
    with pytest.raises(ConfigError, match=f"metric_for_best_model: .*It has .*{MEAN}"):
        toy.train(changes, "trainer.metric_for_best_model=accuracy")


def sweep(toy, *changes):
    folder = toy.folder()
    words = [*toy.arguments(*changes, folder=folder), "--multirun"]
    train_ppo.main(config.from_command_line(words))
    return folder


def test_a_sweep_and_its_report(toy, tmp_path):
    rows = [row | {"data_source": "toy" if i % 2 else "b"} for i, row in enumerate(tiny.prompts())]
    changes = f"""{validating(toy)} data.train_files={tiny.write_rows(tmp_path / "x.jsonl", rows)}
        rollout.val_kwargs.n=2 trainer.total_training_steps=1"""
    folder = sweep(toy, changes, "actor.clip_ratio=0.1,0.3 trainer.seed=1,2,3")
    runs = [harness.Run(folder / str(index)) for index in range(6)]
    swept = [(run.config["actor"]["clip_ratio"], run.config["trainer"]["seed"]) for run in runs]
    assert swept == [(ratio, seed) for ratio in (0.1, 0.3) for seed in (1, 2, 3)]
    alone = toy.train(changes, "actor.clip_ratio=0.3 trainer.seed=2")
    assert runs[4].untimed_metrics() == alone.untimed_metrics()
    assert harness.read_jsonl(folder / "rollouts/4/1.jsonl") == alone.rollouts(1)
    for source in ("toy", "b"):
        own = [x["score"] for x in alone.rollouts(1) if x["data_source"] == source]
        expected = [pytest.approx(statistics.mean(own))] if own else []
        assert alone.series(f"critic/score/by_source/{source}") == expected

    report.report([folder], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    means = [run.series("val-core/toy/reward/mean@2")[-1] for run in runs[:3]]
    mean, reach = statistics.mean(means), 4.3027 * statistics.stdev(means) / 3**0.5
    table = page.partition("Across seeds")[2].partition("</table>")[0]
    assert table.count("<tr>") == 3 and f"{mean - reach:.3f} to {mean + reach:.3f}" in table
    assert f"<h1>{folder.name}/0, {folder.name}/1," in page
    for title in ("reward/odd/mean", "Training reward by source"):
        assert f'alt="{title}"' in page


def test_a_sweep_is_checked_before_any_run(toy):
    with pytest.raises(ConfigError, match="Run 1, actor.ppo_mini_batch_size=9: .*larger"):
        sweep(toy, "actor.ppo_mini_batch_size=2,9")
    assert not (toy.root / f"run{next(toy.numbers) - 1}").exists()


def test_training_from_python_with_objects(toy, tmp_path):
    def score(solution_str, ground_truth):
        return scorers.compute_score("", solution_str, ground_truth)

    class First:
        def sample(self, step, size):
            return range(size)

    pairs = (word.split("=") for word in toy.arguments() if "custom_reward" not in word)
    settings = {key: json.loads(x) if x[0].isdigit() else x for key, x in pairs}
    settings |= {"reward.custom_reward_function": score, "data.train_files": tiny.prompts()}
    expected = toy.train()
    for workers in (0, 1):
        own = {"trainer.default_local_dir": tmp_path / str(workers), "reward.num_workers": workers}
        folder = picoverl.train(settings | own | {"trainer.rollout_data_dir": None})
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
