"""--multirun checks every run, runs each as it would run alone, and keeps it with its results."""

import statistics

import harness
import pytest
import tiny

import config
import train_ppo
from picoverl.cli import report
from picoverl.errors import ConfigError

ONE_STEP = "trainer.total_training_steps=1 data.max_response_length=4"
# It fails while the file `flag` exists, once it has scored `after` samples in this process.
BRITTLE = """
import os, zlib

calls = 0

def compute_score(solution_str, flag, after=0):
    global calls
    calls += 1
    if os.path.exists(flag) and calls > after:
        raise KeyError("the scorer's own mistake")
    return zlib.crc32(solution_str.encode()) % 100 / 100
"""


def sweep(toy, *changes, folder):
    arguments = [*toy.arguments(*changes, folder=folder), "--multirun"]
    train_ppo.main(config.from_command_line(arguments))


def runs_in(folder):
    return [harness.Run(path) for path in sorted(folder.glob("[0-9]*"))]


def rates(folder):
    """Return each run's rate, which its settings and its metrics must agree on."""
    found = [float(run.config["actor"]["optim"]["lr"]) for run in runs_in(folder)]
    assert found == pytest.approx([run.series("actor/lr")[0] for run in runs_in(folder)])
    return found


def state_of(*folders):
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {path: path.stat().st_mtime_ns for path in paths}


def brittle(tmp_path):
    """Return a sweep of two runs, whose second fails at step 2 while the returned file exists."""
    (tmp_path / "scorer.py").write_text(BRITTLE)
    flag = tmp_path / "broken"
    flag.touch()
    key = "reward.custom_reward_function"
    changes = f"""{key}.path={tmp_path}/scorer.py {key}.reward_kwargs.flag={flag}
        {key}.reward_kwargs.after=1000,12 reward.max_retries=0 data.max_response_length=4"""
    return changes, flag


@pytest.mark.slow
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


@pytest.mark.parametrize("save_freq", harness.cases(["1", "null", "-1"], quick=["1"]))
def test_each_rate_stays_with_its_results(toy, save_freq):
    folder = toy.folder()
    changes = f"""{ONE_STEP} trainer.save_freq={save_freq} data.val_files={toy.data}
        trainer.validation_data_dir={folder}/validations"""
    sweep(toy, changes, "actor.optim.lr=0.001,0.01", folder=folder)
    kept = [folder / kind / number for kind in ("", "rollouts", "validations") for number in "01"]
    before = state_of(*kept)
    for swept in ("0.0001,0.001,0.01", "0.01,0.0001", "0.01"):
        sweep(toy, changes, f"actor.optim.lr={swept}", folder=folder)
        assert rates(folder) == [0.001, 0.01, 0.0001]
    assert state_of(*kept) == before
    assert (folder / "rollouts/2/1.jsonl").exists() and (folder / "validations/2/1.jsonl").exists()


@pytest.mark.parametrize(
    "fix", harness.cases(["", "reward.error_score=0", "reward.max_retries=1"], quick=[""])
)
def test_a_sweep_goes_on_after_a_failure(toy, tmp_path, capfd, fix):
    changes, flag = brittle(tmp_path)
    folder = toy.folder()
    with pytest.raises(Exception, match="own mistake"):
        sweep(toy, changes, folder=folder)
    assert f"same command with trainer.default_local_dir={folder}.\n" in capfd.readouterr().err
    before = state_of(folder / "0")

    flag.unlink()
    sweep(toy, changes, fix, folder=folder)
    assert f"Resuming from {folder}/1/global_step_1" in capfd.readouterr().err
    first, second = runs_in(folder)
    assert state_of(folder / "0") == before
    assert second.series("actor/pg_loss") == first.series("actor/pg_loss")
    before = state_of(folder / "0", folder / "1")
    sweep(toy, changes, fix, folder=folder)
    assert state_of(folder / "0", folder / "1") == before and len(runs_in(folder)) == 2


@pytest.mark.slow
def test_a_sweep_and_a_single_run_do_not_mix(toy):
    folder = toy.folder()
    sweep(toy, ONE_STEP, "trainer.seed=1", folder=folder)
    before = state_of(folder)
    with pytest.raises(ConfigError, match="holds a sweep"):
        toy.train(ONE_STEP, folder=folder)
    for more in ("", "--check"):
        with pytest.raises(ConfigError, match="holds a single run"):
            sweep(toy, ONE_STEP, "trainer.seed=1,2", more, folder=folder / "0")
    assert state_of(folder) == before


@pytest.mark.slow
def test_another_shared_setting_or_other_data_makes_new_runs(toy, tmp_path, capfd):
    folder, rows = toy.folder(), tiny.prompts()
    changes = f"{ONE_STEP} data.train_files={tiny.write_rows(tmp_path / 'x.jsonl', rows)}"
    sweep(toy, changes, "actor.optim.lr=0.001,0.01", folder=folder)
    before = state_of(folder / "0", folder / "1")
    sweep(toy, changes, "actor.optim.lr=0.01,0.001 actor.clip_ratio=0.1", folder=folder)
    assert f"is a new run beside {folder}/1: actor.clip_ratio was 0.2" in capfd.readouterr().err
    tiny.write_rows(tmp_path / "x.jsonl", rows[::-1])
    sweep(toy, changes, "actor.optim.lr=0.01", folder=folder)
    assert rates(folder) == [0.001, 0.01, 0.01, 0.001, 0.01]
    assert state_of(folder / "0", folder / "1") == before


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "model.lora_rank=2", "ppo"])
def test_raising_the_steps_of_all_runs_goes_on(toy, more):
    folder = toy.folder()
    changes = f"{toy.ppo if more == 'ppo' else more} trainer.save_freq=null"
    sweep(toy, changes, "trainer.total_training_steps=2 trainer.seed=1,2", folder=folder)
    seconds = [run.series("timing_s/step") for run in runs_in(folder)]
    sweep(toy, changes, "trainer.total_training_steps=3 trainer.seed=2,1", folder=folder)
    assert [run.series("timing_s/step")[:2] for run in runs_in(folder)] == seconds
    alone = toy.train(changes, "trainer.total_training_steps=3 trainer.seed=2")
    assert runs_in(folder)[1].untimed_metrics() == alone.untimed_metrics()


@pytest.mark.slow
def test_a_sweep_over_lengths_or_workers_keeps_each(toy):
    folder = toy.folder()
    for steps in ("1,2", "3,2", "4"):
        sweep(toy, f"trainer.save_freq=1 trainer.total_training_steps={steps}", folder=folder)
    assert [len(run.metrics) for run in runs_in(folder)] == [1, 2, 3, 4]

    folder = toy.folder()
    for tokens in ("100,200", "300,200"):
        sweep(toy, ONE_STEP, f"actor.ppo_max_token_len_per_gpu={tokens}", folder=folder)
    budgets = [run.config["actor"]["ppo_max_token_len_per_gpu"] for run in runs_in(folder)]
    assert budgets == [100, 200, 300]


@pytest.mark.slow
def test_a_sweep_of_branches(toy):
    parent, folder = toy.train("trainer.save_freq=1"), toy.folder()
    before = state_of(parent.folder)
    changes = "trainer.total_training_steps=3 trainer.resume_mode=resume_path"
    for step, swept in ((2, "0.01,0.001"), (2, "0.001,0.1"), (1, "0.001")):
        start = f"trainer.resume_from_path={parent.folder}/global_step_{step}"
        sweep(toy, changes, start, f"actor.optim.lr={swept}", folder=folder)
    assert rates(folder) == [0.01, 0.001, 0.1, 0.001]
    assert [run.series("step") for run in runs_in(folder)] == [[3], [3], [3], [2, 3]]
    assert state_of(parent.folder) == before
    unbroken = toy.train("trainer.total_training_steps=3")
    assert runs_in(folder)[1].untimed_metrics() == unbroken.untimed_metrics()[2:]


@pytest.mark.slow
def test_branches_with_their_parents_settings_write_nothing_in_its_folder(toy):
    parent, folder = toy.train(ONE_STEP, "trainer.save_freq=1").folder, toy.folder()
    before = state_of(parent)
    arguments = f"""--config-path={parent} --config-name=config trainer.default_local_dir={folder}
        trainer.resume_mode=resume_path trainer.resume_from_path={parent}/global_step_1
        trainer.total_training_steps=2 actor.optim.lr=0.1,0.2 --multirun"""
    train_ppo.main(config.from_command_line(arguments.split()))
    assert state_of(parent) == before and (folder / "rollouts/1/2.jsonl").exists()


@pytest.mark.slow
def test_runs_share_no_dump_trace_or_log(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_DIR", str(tmp_path / "board"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    folder = toy.folder()
    changes = f"""{ONE_STEP} skip.rollout.enable=true skip.rollout.steps=[1]
        skip.rollout.dump_dir={tmp_path}/dumps trainer.logger=[tensorboard,wandb]
        global_profiler.steps=[1] global_profiler.save_path={tmp_path}/traces"""
    sweep(toy, changes, "actor.optim.lr=0.001,0.01", folder=folder)
    assert [run.series("skip/loaded") for run in runs_in(folder)] == [[0], [0]]
    for name in ("dumps", "traces", "board"):
        assert sorted(path.name for path in (tmp_path / name).iterdir()) == ["0", "1"]
    assert len({path.read_text() for path in folder.glob("*/wandb_id")}) == 2


@pytest.mark.slow
def test_val_only_finds_each_trained_run(toy):
    folder = toy.folder()
    sweep(toy, "actor.optim.lr=0.001,0.05", folder=folder)
    validating = f"trainer.val_only=true data.val_files={toy.data}"
    sweep(toy, validating, "actor.optim.lr=0.05,0.001", folder=folder)
    for run, rate in zip(runs_in(folder), (0.001, 0.05), strict=True):
        (evaluation,) = run.folder.glob("evaluations/*")
        expected = toy.train(f"data.val_files={toy.data} actor.optim.lr={rate}")
        mean = "val-core/toy/reward/mean@1"
        assert harness.Run(evaluation).series(mean) == expected.series(mean)[-1:]
    with pytest.raises(ConfigError, match="holds no run with these settings"):
        sweep(toy, validating, "actor.optim.lr=0.05,0.2", folder=folder)


@pytest.mark.slow
def test_a_sweep_with_values_from_the_environment(toy, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    function = "reward.custom_reward_function"
    (tmp_path / "scorer.py").write_text("def compute_score(solution_str, **_): return 1")
    changes = f"""{ONE_STEP} {function}.path={tmp_path}/scorer.py trainer.seed=${{oc.env:SEED}}
        trainer.default_local_dir=${{oc.env:OUT}} data.system_prompt='\\${{x}}'"""
    for seed, key in ((1, "first-key-0123"), (1, "other-key-4567"), (2, "other-key-4567")):
        monkeypatch.setenv("SEED", str(seed))
        secret = f"{function}.reward_kwargs.api_key={key}"
        sweep(toy, changes, secret, "actor.optim.lr=0.001,0.01", folder=tmp_path)
        assert rates(tmp_path / "out") == [0.001, 0.01] * seed
    assert "-key-" not in "".join(capfd.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize("save_freq", [1, -1])
def test_a_sweep_of_the_release_is_widened(toy, save_freq):
    folder = toy.folder()
    changes = f"{ONE_STEP} trainer.save_freq={save_freq}"
    sweep(toy, changes, "actor.optim.lr=0.001,0.01", folder=folder)
    for run in runs_in(folder):  # what version 0.1.0 did not write, or wrote otherwise
        (run.folder / "run.json").unlink()
        (run.folder / "history.json").unlink()
        for path in run.folder.rglob("config.yaml"):
            path.write_text(path.read_text().replace("timeout_score: null", "timeout_score: 0.0"))
    before = state_of(folder / "0", folder / "1")
    sweep(toy, ONE_STEP, "trainer.save_freq=null actor.optim.lr=0.0001,0.01,0.001", folder=folder)
    assert rates(folder) == [0.001, 0.01, 0.0001]
    assert state_of(folder / "0", folder / "1") == before


@pytest.mark.slow
def test_a_sweep_on_two_ranks_is_widened(toy):
    folder = toy.folder()
    for swept in ("0.001,0.01", "0.0001,0.01"):
        changes = f"""{ONE_STEP} trainer.save_freq=null actor.optim.lr={swept} --multirun
            data.val_files={toy.data} trainer.metric_for_best_model=val-core/toy/reward/mean@1"""
        arguments = toy.arguments(changes, folder=folder)
        result = harness.execute(harness.torchrun_command(2, "train_ppo.py", *arguments))
        assert result.returncode == 0, result.stderr[-3000:]
    assert rates(folder) == [0.001, 0.01, 0.0001]
    assert len(list(folder.glob("*/best"))) == 3 and not list(folder.glob("*/earlier"))
