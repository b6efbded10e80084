"""A resumed run equals an unbroken one, and a checkpoint is either complete or absent."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import harness
import pytest
import tiny
from harness import ROOT, assert_same_tensors, execute, torchrun_command
from safetensors.torch import load_file
from torch.distributed.checkpoint import HuggingFaceStorageWriter
from transformers import AutoTokenizer, GenerationConfig

import rollout
import workers
from picoverl import files
from picoverl.cli.export import export
from picoverl.errors import ConfigError
from picoverl.forward import model as forward
from picoverl.models import weight_files
from picoverl.models.source import ModelSource
from picoverl.run import checkpoints

pytestmark = pytest.mark.device

SAVING = "trainer.total_training_steps=4 trainer.save_freq=1 actor.optim.lr_warmup_steps=2"
SHORT = "trainer.save_freq=1 trainer.total_training_steps=1"
IN_BACKGROUND = "actor.checkpoint.async_save=true"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def saved(folder):
    return [int(path.name.rpartition("_")[2]) for path in checkpoints.in_folder(folder)]


def resume_from(path):
    return f"trainer.resume_mode=resume_path trainer.resume_from_path={path}"


def assert_same_run(run, unbroken):
    assert_same_tensors(run.state(), unbroken.state())
    assert run.untimed_metrics() == unbroken.untimed_metrics()


@pytest.fixture(scope="module")
def stateful(toy):
    return (
        f"{toy.ppo} {SAVING} data.val_files={toy.data} data.val_max_samples=2 trainer.test_freq=2"
    )


@pytest.fixture(scope="module")
def unbroken(toy, stateful):
    return toy.train(stateful)


def copy_up_to(toy, run, step):
    """Copy a run as if it had been killed before its next save, with metrics beyond `step`."""
    folder = shutil.copytree(run.folder, toy.folder())
    for path in checkpoints.in_folder(folder)[step:]:
        shutil.rmtree(path)
    shutil.rmtree(folder / "hf")
    (folder / "run.json").unlink()
    return folder


@pytest.mark.parametrize(
    "more", harness.cases(["", f"algorithm.filter_groups.enable=true {IN_BACKGROUND}"], quick=[""])
)
def test_resuming_at_every_step_is_bit_for_bit_the_same(toy, stateful, unbroken, more):
    if more:
        unbroken = toy.train(stateful, more)
    assert saved(unbroken.folder) == [1, 2, 3, 4]
    assert len(set(unbroken.series("actor/reward_kl_penalty_coeff"))) == 4
    for step in range(5):
        folder = copy_up_to(toy, unbroken, step)
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 5, "cut sh')
        run = toy.train(stateful, more, folder=folder)
        assert_same_run(run, unbroken)
        assert run.rollouts(4) == unbroken.rollouts(4)


def test_a_finished_run_can_be_extended_with_a_new_rate(toy, capsys):
    run = toy.train("trainer.save_freq=5")
    toy.train(
        "trainer.save_freq=5 trainer.total_training_steps=3 actor.optim.lr=0", folder=run.folder
    )
    assert "actor.optim.lr was 0.001 and is now 0.0" in capsys.readouterr().err
    assert saved(run.folder) == [2, 3] and run.series("actor/lr") == [1e-3, 1e-3, 0]
    with pytest.raises(ConfigError, match="is finished.*steps was 3 and is now 2"):
        toy.train(folder=run.folder)
    with pytest.raises(ConfigError, match="beyond this run's 2 steps"):
        toy.train(resume_from(run.folder))


@pytest.mark.slow
def test_another_runs_checkpoints_are_left_alone(toy, stateful, unbroken):
    before = (unbroken.folder / "config.yaml").read_text(), unbroken.metrics
    for changes, words in {
        f"model.path={tiny.save(toy.root / 'another', tiny.model(seed=9))}": "model.path was",
        f"critic.model.path={toy.model}": "critic.model.path was",
        "trainer.seed=1": "trainer.seed was 0",
        "trainer.resume_mode=disable": "would mix",
        resume_from(unbroken.folder / "global_step_2"): "would mix",
        resume_from(toy.root): "not a finished picoverl checkpoint",
        resume_from(unbroken.folder / "hf"): "no optimizer state",
    }.items():
        with pytest.raises(ConfigError, match=words):
            toy.train(stateful, changes, folder=unbroken.folder)
    assert before == ((unbroken.folder / "config.yaml").read_text(), unbroken.metrics)
    with pytest.raises(ConfigError, match="has a critic"):
        toy.train(resume_from(unbroken.folder / "global_step_1"))


def test_two_live_runs_cannot_share_a_folder(toy, tmp_path):
    code = f"import fcntl; f = open({str(tmp_path / '.lock')!r}, 'w')"
    code += "; fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(ConfigError, match="another run is using"):
            toy.train(folder=tmp_path)
        other.communicate(b"\n")


def test_pruning_counts_by_step_and_touches_only_checkpoints(toy, tmp_path):
    for name in ("global_step_1_best", "global_step_0"):
        (tmp_path / name).mkdir()
    toy.train(SHORT, folder=toy.root / "first")
    shutil.copytree(toy.root / "first" / "global_step_1", tmp_path / "global_step_1")
    toy.train(
        "trainer.total_training_steps=10 trainer.save_freq=3 trainer.max_actor_ckpt_to_keep=2",
        folder=tmp_path,
    )
    assert saved(tmp_path) == [0, 9, 10] and (tmp_path / "global_step_1_best").exists()


def zero_the_end_of(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda shard, _: shard.unlink(), "safetensors is missing"),
        (lambda shard, _: os.truncate(shard, 1000), "has 1000 of its"),
        (lambda shard, _: zero_the_end_of(shard), "checksum of state/shard"),
        (lambda _, manifest: zero_the_end_of(manifest.parent / "stateful.json"), "checksum of"),
        (
            lambda _, manifest: replace_in(manifest, 'drawn": 2', 'drawn": 3'),
            "checksum of progress",
        ),
        (lambda _, manifest: manifest.write_text("{"), "cannot be read"),
        (lambda _, manifest: manifest.unlink(), "not a finished"),
        (lambda _, manifest: manifest.write_text('{"format_version": 2}'), "Upgrade picoverl"),
    ],
)
def test_a_damaged_checkpoint_is_a_clear_error(toy, stateful, unbroken, damage, words):
    folder = copy_up_to(toy, unbroken, 2)
    damage(
        next(folder.glob("global_step_2/state/*.safetensors")),
        folder / "global_step_2/checkpoint.json",
    )
    with pytest.raises(ConfigError, match=f"global_step_2.*{words}"):
        toy.train(stateful, folder=folder)
    assert checkpoints.Checkpoint.open(folder / "global_step_1").progress["step"] == 1


class Killed(BaseException):
    pass


@pytest.mark.parametrize("after", harness.cases(["each file", "the last file"], ["the last file"]))
def test_a_kill_during_a_save_loses_only_that_save(toy, monkeypatch, after):
    changes = "trainer.save_freq=1 trainer.max_actor_ckpt_to_keep=1"
    unbroken, first = toy.train(changes), toy.train(changes, SHORT)
    fsync = os.fsync
    file_count = len(list((unbroken.folder / "global_step_2").rglob("*")))
    for flushed in range(file_count + 1) if after == "each file" else [file_count]:
        folder, calls = shutil.copytree(first.folder, toy.folder()), []

        def dying(descriptor, folder=folder, calls=calls, flushed=flushed):
            if (folder / ".partial-global_step_2/checkpoint.json").exists():
                calls.append(descriptor)
            if len(calls) > flushed:
                raise Killed
            fsync(descriptor)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "fsync", dying)
            toy.train(changes, folder=folder)
        assert saved(folder) == [1]
    with pytest.raises(ConfigError, match="not a finished"):
        toy.train(resume_from(files.partial(folder / "global_step_2")))
    assert_same_run(toy.train(changes, folder=folder), unbroken)
    assert saved(folder) == [2] and not list(folder.glob(".partial*"))


@pytest.mark.parametrize("changes", ["", IN_BACKGROUND])
def test_a_full_disk_keeps_the_earlier_checkpoint(toy, monkeypatch, changes):
    folder, write_data = toy.folder(), HuggingFaceStorageWriter.write_data

    def failing(writer, *arguments):
        if "global_step_2" in str(writer.path):
            raise OSError(28, "No space left on device")
        return write_data(writer, *arguments)

    monkeypatch.setattr(HuggingFaceStorageWriter, "write_data", failing)
    with pytest.raises(ConfigError, match="Cannot write the checkpoint.*No space left"):
        toy.train("trainer.save_freq=1 trainer.max_actor_ckpt_to_keep=1", changes, folder=folder)
    assert saved(folder) == [1] and not list(folder.glob(".partial*"))


def test_a_failed_export_keeps_the_old_one(toy, monkeypatch):
    run = toy.train("trainer.save_freq=2")
    before = load_file(run.folder / "hf/model.safetensors")

    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(weight_files, "write", full_disk)
    with pytest.raises(ConfigError, match="No space left"):
        toy.train("trainer.total_training_steps=3", folder=run.folder)
    assert_same_tensors(load_file(run.folder / "hf/model.safetensors"), before)


@pytest.mark.parametrize(
    ("number", "owner", "method", "call", "step"),
    [
        (signal.SIGTERM, workers.Reference, "log_probs", 3, 2),  # nothing has changed in step 3
        slow(signal.SIGTERM, forward.ValueModel, "forward", 12 + 12 + 2, 1),  # in mid-pass
        (signal.SIGUSR1, workers.Actor, "update", 2, 3),  # the critic has: step 3 is finished
        slow(signal.SIGINT, rollout.BuiltinEngine, "complete", 4, 2),  # in validation
        slow(signal.SIGHUP, rollout.BuiltinEngine, "complete", 3, 1),
    ],
)
def test_a_signal_saves_the_last_consistent_state(
    toy, stateful, unbroken, monkeypatch, number, owner, method, call, step
):
    calls, original, folder = [], getattr(owner, method), toy.folder()

    def signalling(*arguments):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return original(*arguments)

    if owner is forward.ValueModel:
        stateful += " critic.ppo_max_token_len_per_gpu=1"
        unbroken = toy.train(stateful)
    monkeypatch.setattr(owner, method, signalling)
    with pytest.raises(SystemExit) as stop:
        toy.train(stateful, "trainer.save_freq=-1", folder=folder)
    assert stop.value.code == 128 + number and saved(folder) == [step]
    assert_same_run(toy.train(stateful, folder=folder), unbroken)


def test_export_and_val_only(toy, stateful, unbroken, tmp_path):
    export(unbroken.folder / "global_step_4", tmp_path / "hf")
    assert_same_tensors(
        *(load_file(f / "hf/model.safetensors") for f in (tmp_path, unbroken.folder))
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == tiny.TEMPLATE
    assert GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id == [tiny.EOS, tiny.END]
    with pytest.raises(ConfigError, match="exists already"):
        export(unbroken.folder / "global_step_2", tmp_path / "hf")

    key, looking = "val-core/toy/reward/mean@1", f"{stateful} trainer.val_only=true"
    before, at_two, at_four = unbroken.series(key)
    assert before != at_four
    assert toy.train(looking).series(key) == [before]
    assert toy.train(looking, f"model.path={tmp_path}/hf").series(key) == [at_four]
    assert toy.train(looking, resume_from(unbroken.folder / "global_step_2")).series(key) == [
        at_two
    ]
    in_place = toy.train(looking, folder=copy_up_to(toy, unbroken, 2))
    assert in_place.untimed_metrics() == unbroken.untimed_metrics()
    assert not in_place.config["trainer"]["val_only"]


def test_format_version_1_still_loads(toy, tmp_path, monkeypatch):
    """tests/reference/checkpoint_v1 was saved on two ranks, and must never be made anew."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/reference/checkpoint_v1", tmp_path / "v1"))
    arguments = ["--config-path=run/global_step_2", "--config-name=config"]
    assert_same_tensors(harness.train(arguments).state(), load_file("state.safetensors"))
    expected = json.loads(Path("step_3.json").read_text())
    run = harness.train([*arguments, "trainer.total_training_steps=3"])
    assert run.series("actor/reward_kl_penalty_coeff")[-1] == expected["kl_coef"]
    assert [sample["prompt_ids"] for sample in run.rollouts(3)] == expected["prompt_ids"]
    export(Path("run/global_step_2"), Path("out"))
    assert Path("out/model.safetensors").exists()


@pytest.mark.slow
def test_the_export_command_is_quiet(tmp_path):
    folder = shutil.copytree(ROOT / "tests/reference/checkpoint_v1", tmp_path / "v1")
    command = [sys.executable, "-m", "picoverl", "export", "run/global_step_2", "out"]
    result = execute(command, cwd=folder)
    assert (result.returncode, result.stderr) == (0, "")
    assert (folder / "out/model.safetensors").exists()


@pytest.fixture(scope="module")
def two_ranks(toy, stateful):
    unbroken, broken, broken_async = toy.folder(), toy.folder(), toy.folder()
    failing = "full_disk_on_rank_one"
    jobs = [
        toy.arguments(stateful, folder=unbroken),
        [failing, *toy.arguments(stateful, "trainer.save_freq=2", folder=broken)],
        toy.arguments(stateful, folder=broken),
        [
            failing,
            *toy.arguments(stateful, IN_BACKGROUND, folder=broken_async),
        ],
    ]
    output = harness.launch(2, jobs, toy.root).stdout
    return harness.Run(unbroken), harness.Run(broken), broken_async, output


@pytest.mark.slow
def test_a_full_disk_on_one_rank_is_told_to_all_and_the_run_resumes(two_ranks):
    unbroken, broken, broken_async, output = two_ranks
    for rank in (0, 1):
        assert output.count(f"rank {rank} was told: Cannot write the checkpoint") == 2
    assert "No space left on device" in output
    assert saved(broken_async) == [1, 2, 3] and not list(broken_async.glob(".partial*"))
    assert_same_run(broken, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_goes_on_with_another_number_of_ranks(toy, stateful, two_ranks, ranks):
    unbroken = two_ranks[0]
    jobs = {
        "loaded": f"{stateful} {resume_from(unbroken.folder / 'global_step_4')}",
        "went on": f"{stateful} {resume_from(unbroken.folder / 'global_step_3')}",
    }
    runs = toy.launch(ranks, jobs) if ranks > 1 else {name: toy.train(jobs[name]) for name in jobs}
    assert_same_tensors(runs["loaded"].state(), unbroken.state())
    for name in ("prompt_ids", "response_ids"):
        assert [s[name] for s in runs["went on"].rollouts(4)] == [
            s[name] for s in unbroken.rollouts(4)
        ]
    assert harness.relative_error(runs["went on"].gradients()[0], unbroken.gradients()[-2]) < 1e-4
    if ranks > 1:  # shards of uneven size, and empty ones, load too
        back = toy.train(stateful, resume_from(runs["went on"].folder / "global_step_4"))
        assert_same_tensors(back.state(), runs["went on"].state())


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_torchrun_restarts_after_a_rank_is_ended_in_mid_step(toy, stateful, two_ranks, number):
    folder, section = toy.folder(), "reward.custom_reward_function"
    changes = f"""{section}.name=signals_its_rank {section}.reward_kwargs.number={int(number)}
        {section}.reward_kwargs.flag={folder}/global_step_2 reward.num_workers=1 reward.timeout=900
        trainer.resume_mode=disable"""
    arguments = toy.arguments(stateful, changes, folder=folder)
    result = execute(
        torchrun_command(2, ROOT / "train_ppo.py", *arguments, options=["--max-restarts=1"])
    )
    assert result.returncode == 0 and "Resuming from" in result.stderr, result.stderr[-3000:]
    assert ("Stopped by SIGTERM" in result.stderr) == (number == signal.SIGTERM)
    assert_same_tensors(
        *(load_file(f / "hf/model.safetensors") for f in (folder, two_ranks[0].folder))
    )
    assert harness.Run(folder).untimed_metrics() == two_ranks[0].untimed_metrics()


@pytest.mark.slow
def test_a_background_save_resumes_and_builds_no_model_in_its_thread(toy, monkeypatch):
    threads, empty = set(), ModelSource.empty

    def recording(*arguments):
        threads.add(threading.current_thread())
        return empty(*arguments)

    monkeypatch.setattr(ModelSource, "empty", recording)
    run = toy.train("trainer.save_freq=1", IN_BACKGROUND)
    assert threads == {threading.main_thread()}
    assert_same_run(toy.train("trainer.save_freq=1", folder=copy_up_to(toy, run, 1)), run)
