"""However a run ends, its finished steps are kept, and no job overwrites another's results."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import faults
import harness
import psutil
import pytest
import tiny
from harness import ROOT, Run, assert_same_tensors
from safetensors.torch import load_file

import train_ppo
import workers
from picoverl.cli.export import export
from picoverl.errors import ConfigError
from picoverl.run.checkpoints import Checkpoint
from picoverl.run.earlier import read_metrics

pytestmark = pytest.mark.device

SCORER = "reward.custom_reward_function"


def saved(folder):
    return sorted(path.name for path in folder.glob("*_step_*"))


def weights(folder):
    return load_file(folder / "hf/model.safetensors")


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if "-state" not in path.name}


@pytest.fixture(scope="module")
def job(toy):
    return f"{toy.ppo} data.val_files={toy.data} data.val_max_samples=2"


@pytest.fixture(scope="module")
def unbroken(toy, job):
    return toy.train(job)


@pytest.mark.parametrize("phase", harness.cases(faults.PHASES, ["in a block", "actor", "export"]))
def test_an_error_in_any_phase_keeps_the_finished_steps(toy, job, unbroken, phase):
    folder = toy.folder()
    with faults.failing(phase), pytest.raises(ZeroDivisionError, match="Injected"):
        toy.train(job, folder=folder)
    assert saved(folder) == [faults.PHASES[phase][2]]
    assert_same_tensors(toy.train(job, folder=folder).state(), unbroken.state())


@pytest.mark.slow
def test_an_error_on_either_of_two_ranks_keeps_the_finished_steps(toy, job):
    cases = {(phase, rank): toy.folder() for phase in faults.PHASES for rank in (0, 1)}
    names = {folder: faults.PHASES[phase][2] for (phase, _), folder in cases.items()}
    unbroken = toy.folder()
    jobs = [toy.arguments(job, "trainer.save_freq=1", folder=unbroken)]
    for (phase, rank), folder in cases.items():
        jobs.append([f"failing:{phase}:{rank}", *toy.arguments(job, folder=folder)])
    harness.launch(2, jobs + [toy.arguments(job, folder=folder) for folder in names], toy.root)
    for folder, name in names.items():
        assert saved(folder) == [name]
        if (unbroken / name).exists():
            ours, theirs = (Checkpoint.open(run / name) for run in (folder, unbroken))
            assert ours.progress == theirs.progress
            assert_same_tensors(dict(ours.tensors("")), dict(theirs.tensors("")))
        assert_same_tensors(Run(folder).state(), Run(unbroken).state())


def test_the_weights_of_an_unfinished_step_can_be_used(toy, job, tmp_path, capsys):
    folder, two_steps = toy.folder(), toy.train(job, "trainer.total_training_steps=2")
    for _ in range(2):
        with faults.failing("actor"), pytest.raises(ZeroDivisionError):
            toy.train(job, "trainer.save_freq=2", folder=folder)
    assert saved(folder) == ["global_step_2", "unfinished_step_3", "unfinished_step_3-2"]
    assert f"not from {folder}/unfinished_step_3" in capsys.readouterr().err
    export(folder / "unfinished_step_3", tmp_path / "hf")
    assert_same_tensors(weights(tmp_path), weights(two_steps.folder))
    resume = f"trainer.resume_mode=resume_path trainer.resume_from_path={folder}/unfinished_step_3"
    assert toy.train(job, resume, folder=folder).series("step") == [0, 1, 2, 3]


def test_no_varied_group_and_endless_nans_lose_nothing(toy, monkeypatch):
    step, folder = train_ppo.Trainer.step, toy.folder()

    def flat_from_step_two(trainer, before):
        if before.step == 1:
            trainer.setup.scorer.custom.functions[0].function = lambda **_: 1.0
        return step(trainer, before)

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="no group"):
        patch.setattr(train_ppo.Trainer, "step", flat_from_step_two)
        toy.train("algorithm.filter_groups.enable=true", folder=folder)
    assert saved(folder) == ["global_step_1"]

    norms, folder = iter([1.0, float("nan"), float("nan")]), toy.folder()
    monkeypatch.setattr(workers, "clip_gradients", lambda *_: next(norms))
    with pytest.raises(FloatingPointError):
        toy.train("trainer.total_training_steps=4 trainer.max_skipped_updates=2", folder=folder)
    assert saved(folder) == ["global_step_2"]


def test_a_closed_pipe_stops_the_run_and_saves(toy, job, unbroken, monkeypatch):
    (reader, writer), step, folder = os.pipe(), train_ppo.Trainer.step, toy.folder()

    def closing(trainer, before):
        if before.step == 1:
            os.close(reader)
        return step(trainer, before)

    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(train_ppo.Trainer, "step", closing)
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        with pytest.raises(SystemExit) as stop:
            toy.train(job, folder=folder)
    assert (stop.value.code, saved(folder)) == (128 + signal.SIGPIPE, ["global_step_2"])
    assert_same_tensors(toy.train(job, folder=folder).state(), unbroken.state())


def test_help_into_a_closed_pipe_is_quiet():
    command = [sys.executable, "train_ppo.py", "--help"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.close()
        assert run.stderr.read() == b""


def test_nohup_is_respected(toy, monkeypatch):
    step = train_ppo.Trainer.step

    def hanging_up(*arguments):
        os.kill(os.getpid(), signal.SIGHUP)
        return step(*arguments)

    monkeypatch.setattr(train_ppo.Trainer, "step", hanging_up)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert toy.train().series("step") == [1, 2]
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_when_torchrun_is_killed_the_ranks_save_and_nothing_is_left(toy, tmp_path):
    (tmp_path / "stalling.py").write_text(
        "import os, subprocess\n"
        "helper = subprocess.Popen(['sleep', '900'])\n"
        "def compute_score(solution_str, **_):\n"
        f"    if os.path.exists('{tmp_path}/run/rollouts/1.jsonl'):\n"
        f"        subprocess.run('touch {tmp_path}/stalled; sleep 900', shell=True)\n"
        "    return len(solution_str)\n"
    )
    changes = f"{SCORER}.path={tmp_path}/stalling.py reward.num_workers=1 reward.timeout=900"
    arguments = toy.arguments(changes, folder=tmp_path / "run")
    command = harness.torchrun_command(2, ROOT / "train_ppo.py", *arguments)
    with subprocess.Popen(command, env=harness.environment()) as torchrun:
        while not (tmp_path / "stalled").exists():
            assert torchrun.poll() is None
            time.sleep(0.1)
        started = psutil.Process(torchrun.pid).children(recursive=True)
        torchrun.kill()
    assert sum(process.name() == "sleep" for process in started) >= 4
    assert harness.survivors(started, seconds=30) == []
    assert saved(tmp_path / "run") == ["global_step_1"]


@pytest.mark.parametrize("other", harness.cases(["model", "data", "rate", "again"], ["rate"]))
def test_a_second_job_keeps_the_results_of_the_first(toy, job, unbroken, tmp_path, other):
    changes = {
        "model": f"model.path={tiny.save(tmp_path / 'other', tiny.model(seed=9))}",
        "data": f"data.train_files={tiny.write_rows(tmp_path / 'a.jsonl', tiny.prompts()[:8])}",
        "rate": "actor.optim.lr=0.1",
        "again": "trainer.resume_mode=disable",
    }[other]
    folder = shutil.copytree(unbroken.folder, toy.folder())
    first = set(contents(folder).values())
    with faults.failing("scoring"), pytest.raises(ZeroDivisionError):  # it takes two attempts
        toy.train(job, changes, folder=folder)
    changes = changes.replace("disable", "auto")
    assert toy.train(job, changes, folder=folder).series("step") == [0, 1, 2, 3]
    assert first <= set(contents(folder).values())
    (kept,) = folder.glob("earlier/*")
    assert_same_tensors(weights(kept), weights(unbroken.folder))
    assert Run(kept).metrics == unbroken.metrics


@pytest.mark.slow
def test_a_model_beyond_the_last_checkpoint_is_kept_too(toy, job, unbroken):
    folder = toy.folder()
    with faults.failing("scoring"), pytest.raises(ZeroDivisionError):
        toy.train(job, folder=folder)
    toy.train(job, folder=folder)
    assert not (folder / "earlier").exists()
    toy.train(job, "trainer.total_training_steps=4", folder=folder)
    assert_same_tensors(weights(*folder.glob("earlier/*")), weights(unbroken.folder))


@pytest.mark.slow
def test_a_model_is_kept_when_another_runs_checkpoint_is_resumed_in_its_folder(toy):
    short, long = toy.train("trainer.total_training_steps=1"), toy.train("trainer.save_freq=2")
    before = weights(short.folder)
    resume = f"trainer.resume_mode=resume_path trainer.resume_from_path={long.folder}/global_step_2"
    run = toy.train(resume, "trainer.total_training_steps=3", folder=short.folder)
    assert run.series("step") == [3]
    assert_same_tensors(weights(*short.folder.glob("earlier/*")), before)


@pytest.mark.parametrize("save_freq", [-1, 1])
def test_val_only_changes_no_record(toy, job, tmp_path, capsys, save_freq):
    job += f" trainer.save_freq={save_freq} trainer.validation_data_dir={tmp_path}/run/val"
    folder = toy.train(job, folder=tmp_path / "run").folder
    before, other = contents(folder), tiny.write_rows(tmp_path / "b.jsonl", tiny.prompts()[5:])
    toy.train(job, f"trainer.val_only=true data.val_files={other}", folder=folder)
    assert before.items() <= contents(folder).items()
    (evaluation,) = folder.glob("evaluations/*")
    assert len(Run(evaluation).series("val-core/toy/reward/mean@1")) == 1
    assert len(list(evaluation.glob("?.jsonl"))) == 1
    assert ("has the run's latest weights" in capsys.readouterr().err) == (save_freq < 0)


def test_val_only_fills_a_gap(toy):
    folder = toy.train("trainer.save_freq=2").folder
    run = toy.train(f"trainer.val_only=true data.val_files={toy.data}", folder=folder)
    assert "val-core/toy/reward/mean@1" in run.metrics[-1] and len(run.series("actor/lr")) == 2


@pytest.mark.parametrize("damage", [bytes(90), b"\xff\xfe", b"[]", b'{"step": "x"}', b"{}"])
def test_a_damaged_line_of_metrics_is_left_out(tmp_path, capsys, damage):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(damage + b'\n{"step": 2, "loss": null}\n{"step": 3, "cut sh')
    assert read_metrics(path) == {2: {"step": 2, "loss": None}}
    assert "metrics.jsonl has 1 damaged lines" in capsys.readouterr().err


@pytest.mark.slow
def test_a_damaged_log_stops_nothing(toy, capsys):
    folder = toy.train("trainer.save_freq=2").folder
    last = (folder / "metrics.jsonl").read_bytes().split(b"\n")[1]
    (folder / "metrics.jsonl").write_bytes(bytes(90) + b"\n" + last + b"\n")
    run = toy.train("trainer.total_training_steps=3", folder=folder)
    assert run.series("step") == [2, 3] and run.metrics[0] == json.loads(last)
    assert "metrics.jsonl has 1 damaged lines" in capsys.readouterr().err
