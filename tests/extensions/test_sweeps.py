"""--multirun checks every run, runs each as it would run alone, and the report compares them."""

import statistics

import harness
import pytest
import tiny

import config
import train_ppo
from picoverl.cli import report
from picoverl.errors import ConfigError


def sweep(toy, *changes, folder):
    arguments = [*toy.arguments(*changes, folder=folder), "--multirun"]
    train_ppo.main(config.from_command_line(arguments))


def test_a_sweep_and_its_report(toy, tmp_path):
    rows = tiny.prompts()
    for index, row in enumerate(rows):
        row["data_source"] = "toy" if index % 2 else "b"
    changes = f"""data.train_files={tiny.write_rows(tmp_path / "x.jsonl", rows)}
        data.val_files={toy.data} trainer.test_freq=1 actor.optim.lr=1e-2
        rollout.val_kwargs.n=2 trainer.total_training_steps=1"""
    folder = toy.folder()
    sweep(toy, changes, "actor.clip_ratio=0.1,0.3 trainer.seed=1,2,3", folder=folder)
    runs = [harness.Run(folder / str(index)) for index in range(6)]
    swept = [(run.config["actor"]["clip_ratio"], run.config["trainer"]["seed"]) for run in runs]
    assert swept == [(ratio, seed) for ratio in (0.1, 0.3) for seed in (1, 2, 3)]

    alone = toy.train(changes, "actor.clip_ratio=0.3 trainer.seed=2")
    assert runs[4].untimed_metrics() == alone.untimed_metrics()
    assert harness.read_jsonl(folder / "rollouts/4/1.jsonl") == alone.rollouts(1)
    for source in ("toy", "b"):
        scores = [line["score"] for line in alone.rollouts(1) if line["data_source"] == source]
        expected = [pytest.approx(statistics.mean(scores))] if scores else []
        assert alone.series(f"critic/score/by_source/{source}") == expected

    report.report([folder], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    means = [run.series("val-core/toy/reward/mean@2")[-1] for run in runs[:3]]
    mean, half_width = statistics.mean(means), 4.3027 * statistics.stdev(means) / 3**0.5
    table = page.partition("Across seeds")[2].partition("</table>")[0]
    assert table.count("<tr>") == 3
    assert f"{mean - half_width:.3f} to {mean + half_width:.3f}" in table
    assert f"<h1>{folder.name}/0, {folder.name}/1," in page
    for title in ("reward/odd/mean", "Training reward by source"):
        assert f'alt="{title}"' in page


def test_a_sweep_is_checked_before_any_run(toy):
    folder = toy.folder()
    with pytest.raises(ConfigError, match="Run 1, actor.ppo_mini_batch_size=9: .*larger"):
        sweep(toy, "actor.ppo_mini_batch_size=2,9", folder=folder)
    assert not folder.exists()
