"""A run folder stands for one training, which is saved by default and recognised by content."""

import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import harness
import pytest
import tiny
import torch
from harness import assert_same_tensors
from safetensors.torch import load_file

import config
import picoverl
import train_ppo
import workers
from picoverl.cli.export import export
from picoverl.errors import ConfigError
from picoverl.run import autosave, checkpoints
from picoverl.run.saved import identify
from picoverl.settings.loader import to_yaml

MEAN = "val-core/toy/reward/mean@1"
BY_DEFAULT = "trainer.save_freq=null"
LORA = "model.lora_rank=2"
ASYNC = "trainer.v1.trainer_mode=colocate_async"


def steps(count):
    return f"trainer.total_training_steps={count}"


def saved(folder):
    return list(map(checkpoints.step_of, checkpoints.in_folder(folder)))


def branch_of(path):
    return f"trainer.resume_mode=resume_path trainer.resume_from_path={path}"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def weights(model):
    return load_file(model / "model.safetensors")


def validating(toy):
    return f"data.val_files={toy.data} trainer.test_freq=1 actor.optim.lr=1e-2"


@pytest.fixture
def failing_in(monkeypatch):
    """Return a function that makes a run fail once, when it is about to update in a step."""

    def arrange(step):
        update = workers.Actor.update

        def failing(actor, batch, current):
            if current == step:
                monkeypatch.setattr(workers.Actor, "update", update)
                raise MemoryError
            return update(actor, batch, current)

        monkeypatch.setattr(workers.Actor, "update", failing)
        return pytest.raises(MemoryError)

    return arrange


# Saving by default


def test_by_default_each_tenth_is_saved_and_only_the_newest_is_kept(toy, monkeypatch):
    folder, on_disk, step = toy.folder(), [], train_ppo.Trainer.step

    def looking(trainer, before):
        on_disk.append(saved(folder))
        return step(trainer, before)

    monkeypatch.setattr(train_ppo.Trainer, "step", looking)
    monkeypatch.setattr(autosave, "BYTES_PER_SECOND", 1e15)
    toy.train(BY_DEFAULT, steps(20), "data.max_response_length=2", folder=folder)
    assert on_disk == [[], []] + [[done - done % 2] for done in range(2, 20)]
    assert saved(folder) == [20]


@pytest.mark.parametrize(
    ("parameters", "seconds_per_step", "expected"),
    [
        (1e6, 10, [10, 20, 30, 40, 50, 60, 70, 80, 90]),
        (1e6, 300, [6, 10, 16, 20, 26, 30, 36, 40, 46, 50, 56, 60, 66, 70, 76, 80, 86, 90, 96]),
        (135e6, 3, [50]),  # the demo: a save would take 8 seconds
        (70e9, 60, [30, 50, 80]),
    ],
)
def test_when_automatic_saves_are_due(monkeypatch, parameters, seconds_per_step, expected):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(autosave, "time", clock)
    learner = SimpleNamespace(parameters=[torch.empty(int(parameters), device="meta")])
    schedule, due = autosave.Autosave(learner, None), []
    for step in range(1, 100):
        clock.monotonic = lambda step=step: step * seconds_per_step
        if schedule.is_due(step / 100):
            due.append(step)
            schedule.restart(step / 100)
    assert due == expected


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_is_killed_after_30_of_40_steps_resumes(toy, tmp_path, ranks):
    scorer, folder = tmp_path / "killing.py", toy.folder()
    scorer.write_text(
        f"""import os, pathlib
def compute_score(solution_str, step):
    flag = pathlib.Path({str(tmp_path / "killed")!r} + os.environ.get("RANK", "0"))
    if step == 31 and not flag.exists():
        flag.touch()
        os.kill(os.getpid(), {int(signal.SIGKILL)})
    return len(solution_str)
"""
    )
    changes = f"{BY_DEFAULT} {steps(40)} reward.custom_reward_function.path={scorer}"

    def launch(folder):
        arguments = toy.arguments(changes, folder=folder)
        return harness.execute(harness.torchrun_command(ranks, "train_ppo.py", *arguments))

    assert launch(folder).returncode != 0
    assert saved(folder) == [28]
    (tmp_path / "killed0").touch()
    (tmp_path / "killed1").touch()
    assert "Resuming from" in launch(folder).stderr
    assert launch(tmp_path / "unbroken").returncode == 0
    assert_same_tensors(weights(folder / "hf"), weights(tmp_path / "unbroken/hf"))


@pytest.mark.parametrize("more", harness.cases(["", LORA, ASYNC], quick=[""]))
def test_a_finished_run_is_left_alone_until_its_steps_are_raised(toy, capsys, more):
    run = toy.train(BY_DEFAULT, more)
    before = contents(run.folder)
    toy.train(BY_DEFAULT, more, "reward.num_workers=1", folder=run.folder)
    assert contents(run.folder) == before and "already finished" in capsys.readouterr().err
    toy.train(BY_DEFAULT, more, steps(3), folder=run.folder)
    assert "Resuming from" in capsys.readouterr().err and saved(run.folder) == [3]
    assert_same_tensors(run.state(), toy.train(more, steps(3)).state())


def test_a_checkpoint_that_was_asked_for_is_never_deleted(toy):
    run = toy.train("trainer.save_freq=1")
    toy.train(BY_DEFAULT, steps(4), folder=run.folder)
    assert saved(run.folder) == [1, 2, 4]
    toy.train(BY_DEFAULT, steps(6), branch_of(run.folder / "global_step_4"), folder=run.folder)
    assert saved(run.folder) == [1, 2, 4, 6]


# One folder, one training


@pytest.mark.parametrize(
    "other",
    harness.cases(
        ["actor.optim.lr=0.01", f"trainer.seed=1 {steps(3)}", "trainer.resume_mode=disable"],
        quick=["actor.optim.lr=0.01"],
    ),
)
def test_another_training_moves_a_finished_one_aside_whole(toy, failing_in, other):
    run = toy.train(BY_DEFAULT)
    first_weights, first_metrics = weights(run.folder / "hf"), run.metrics
    with failing_in(1):
        toy.train(BY_DEFAULT, other, folder=run.folder)
    assert not (run.folder / "hf").exists() and saved(run.folder) == []

    (archive,) = (run.folder / "earlier").iterdir()
    assert harness.Run(archive).metrics == first_metrics and saved(archive) == [2]
    assert harness.Run(archive).config["actor"]["optim"]["lr"] == 1e-3
    assert_same_tensors(weights(identify(archive).model), first_weights)
    toy.train(BY_DEFAULT, other, folder=run.folder)
    assert_same_tensors(run.state(), toy.train(other).state())


@pytest.mark.slow
def test_a_finished_run_is_not_credited_to_an_edited_scorer(toy, tmp_path):
    scorer = tmp_path / "edited.py"
    changes = f"{BY_DEFAULT} reward.custom_reward_function.path={scorer}"
    for score in (1, 2, 3):
        scorer.write_text(f"def compute_score(solution_str):\n    return {score}")
        run = toy.train(changes, folder=tmp_path / "run")
        assert run.series("critic/score/mean") == [score, score]
    archives = sorted((run.folder / "earlier").iterdir())
    assert [harness.Run(path).series("critic/score/mean") for path in archives] == [[1, 1], [2, 2]]
    assert [saved(path) for path in archives] == [[], [2]]  # so the disk that they take is bounded
    assert all((path / "hf").is_dir() for path in archives)


@pytest.mark.slow
def test_a_branch_on_other_data_goes_on_with_another_epoch(toy, tmp_path):
    parent = toy.train(BY_DEFAULT, steps(4))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.prompts()[:4])
    changes = f"{BY_DEFAULT} {steps('null')} {branch_of(parent.folder)} data.train_files={rows}"
    run = toy.train(changes, "trainer.total_epochs=1")
    toy.train(changes, "trainer.total_epochs=2", folder=run.folder)
    assert run.series("step") == [5, 6] and not (run.folder / "earlier").exists()


@pytest.mark.slow
def test_the_same_call_from_python_is_the_same_run(toy, capsys):
    def score(solution_str):
        return len(solution_str)

    pairs = (word.split("=") for word in toy.arguments() if "custom_reward" not in word)
    settings = {
        key: json.loads(text) if text[-1].isdigit() and "/" not in text else text
        for key, text in pairs
        if key != "model.dtype"
    }
    settings |= {"reward.custom_reward_function": score, "trainer.save_freq": 1}
    assert picoverl.train(settings) == picoverl.train(settings)
    assert "already finished" in capsys.readouterr().err


def test_a_finished_run_with_checkpoints_is_not_relabelled(toy):
    run = toy.train("trainer.save_freq=1")
    before = contents(run.folder)
    with pytest.raises(ConfigError, match="is finished.*actor.optim.lr was 0.001"):
        toy.train("trainer.save_freq=1 actor.optim.lr=0.01", folder=run.folder)
    with pytest.raises(ConfigError, match="would replace with its own result"):
        toy.train(f"model.path={run.folder}/hf", folder=run.folder)
    with pytest.raises(ConfigError, match="is a model or a checkpoint"):
        toy.train(folder=run.folder / "hf")
    assert contents(run.folder) == before


@pytest.mark.parametrize("as_released", harness.cases([False, True], quick=[False]))
def test_a_run_stands_for_its_latest_weights(toy, failing_in, evaluated, tmp_path, as_released):
    folder = toy.folder()
    with failing_in(2):
        toy.train(validating(toy), steps(4), folder=folder)
    assert identify(folder).checkpoint == folder / "global_step_1"
    run = toy.train(validating(toy), steps(4), folder=folder)
    if as_released:
        (folder / "run.json").unlink()
    means = run.series(MEAN)
    assert saved(folder) == [1] and means[1] != means[4]

    result = evaluated(folder)
    assert (result["step"], result[MEAN]) == (4, means[4])
    with pytest.raises(ConfigError, match="stands for .*hf, which is a Hugging Face model"):
        export(folder, tmp_path / "out")
    with pytest.raises(ConfigError, match="no optimizer state"):
        toy.train(branch_of(folder))
    before = contents(folder)
    toy.train(validating(toy), steps(4), folder=folder)
    assert contents(folder) == before
    toy.train(validating(toy), steps(4), "trainer.val_only=true", folder=folder)
    (evaluation,) = (folder / "evaluations").iterdir()
    assert harness.Run(evaluation).series(MEAN) == [means[4]]


@pytest.mark.slow
def test_an_unfinished_extension_is_later_than_its_export(toy, failing_in, evaluated, tmp_path):
    run = toy.train(validating(toy), BY_DEFAULT)
    with failing_in(4):
        toy.train(validating(toy), BY_DEFAULT, steps(5), folder=run.folder)
    means = run.series(MEAN)
    assert evaluated(run.folder)[MEAN] == means[3] != means[2]
    assert evaluated(run.folder / "hf")[MEAN] == means[2]
    assert not identify(run.folder).status.is_finished
    export(run.folder, tmp_path / "out")
    assert evaluated(tmp_path / "out", *toy.arguments(validating(toy))[3:])[MEAN] == means[3]


@pytest.mark.slow
def test_eval_brings_the_runs_settings_and_obeys_or_refuses_each_argument(
    toy, evaluated, tmp_path, monkeypatch
):
    run = toy.train(validating(toy), f"trainer.metric_for_best_model={MEAN}")
    best = json.loads((run.folder / "best/best.json").read_text())
    monkeypatch.chdir(run.folder / "best")
    result = evaluated(".")
    assert (result["step"], result[MEAN]) == (best["step"], best["value"])

    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    samples = f"trainer.validation_data_dir={tmp_path}/samples"
    evaluated(run.folder, "--model.custom-chat-template", template, samples)
    (file,) = (tmp_path / "samples").glob("*.jsonl")
    assert harness.read_jsonl(file)[0]["input"].count("u:") == 0

    assert evaluated(run.folder, *toy.arguments(validating(toy)))[MEAN] == run.series(MEAN)[-1]
    for argument, words in {
        f"model.path={toy.critic}": "the first argument",
        "trainer.resume_mode=auto": "the first argument",
        "rollout.n=8": "set rollout.val_kwargs.n",
        "rollout.temperature=0.3": "set rollout.val_kwargs.temperature",
        "trainer.val_only=false": "never trains",
    }.items():
        with pytest.raises(ConfigError, match=words):
            evaluated(run.folder, argument)


@pytest.mark.slow
def test_eval_leaves_the_runs_servers_alone(toy, evaluated):
    run = toy.train(validating(toy))
    address = f"http://127.0.0.1:{harness.free_port()}"
    stored = run.config
    stored["rollout"] |= {"name": "sglang", "server_urls": [address]}
    harness.write_json(run.folder / "config.yaml", stored)
    assert evaluated(run.folder)[MEAN] == run.series(MEAN)[-1]
    with pytest.raises(ConfigError, match=f"{address} cannot be used"):  # no server is there
        evaluated(run.folder, f"rollout.server_urls=[{address}]")


# Models and data are recognised by their content


@pytest.mark.slow
def test_a_replaced_base_model_is_refused_and_a_moved_one_is_not(toy, evaluated, tmp_path):
    base = shutil.copytree(toy.model, tmp_path / "base")
    changes = f"{LORA} {BY_DEFAULT} {validating(toy)}"
    run = toy.train(changes, f"model.path={base}")
    checkpoint, moved = run.folder / "global_step_2", base.rename(tmp_path / "moved")
    tiny.save(base, tiny.model(seed=9))

    with pytest.raises(ConfigError, match="--base.*its weights have changed"):
        export(checkpoint, tmp_path / "out")
    with pytest.raises(ConfigError, match="content of model.path .* has changed"):
        evaluated(checkpoint)
    with pytest.raises(ConfigError, match="content of model.path .* has changed"):
        toy.train(changes, steps(3), f"model.path={base}", folder=run.folder)
    assert evaluated(run.folder)[MEAN] == run.series(MEAN)[-1]  # hf/ needs no base

    export(checkpoint, tmp_path / "out", base=str(moved))
    assert_same_tensors(weights(tmp_path / "out"), weights(run.folder / "hf"))
    toy.train(changes, steps(3), f"model.path={moved}", folder=run.folder)
    assert run.series("actor/lr") == [1e-2] * 3 and not (run.folder / "earlier").exists()


@pytest.mark.slow
def test_a_full_checkpoint_takes_nothing_from_a_replaced_base(toy, tmp_path):
    base = shutil.copytree(toy.family("llama"), tmp_path / "base")
    run = toy.train(BY_DEFAULT, f"model.path={base}")
    expected = weights(run.folder / "hf")
    shutil.copy(tiny.save(tmp_path / "other", tiny.model(seed=9)) / "model.safetensors", base)
    export(run.folder, tmp_path / "out")
    del expected["mtp.fc.weight"]
    assert_same_tensors(weights(tmp_path / "out"), expected)


@pytest.mark.parametrize("saving", harness.cases([BY_DEFAULT, "trainer.save_freq=2"], [BY_DEFAULT]))
def test_changed_data_is_refused_and_moved_data_is_not(toy, tmp_path, saving):
    file = Path(shutil.copy(toy.data, tmp_path / "rows.jsonl"))
    run = toy.train(saving, f"data.train_files={file}")
    moved = shutil.copy(file, tmp_path / "moved.jsonl")
    tiny.write_rows(file, [tiny.row(f"{number}-", "1") for number in range(8)] + tiny.prompts())
    before = contents(run.folder)
    with pytest.raises(ConfigError, match=r"content of data.train_files \(.*rows.jsonl\)"):
        toy.train(saving, steps(4), f"data.train_files={file}", folder=run.folder)
    assert contents(run.folder) == before
    toy.train(saving, steps(4), f"data.train_files={moved}", folder=run.folder)
    assert_same_tensors(run.state(), toy.train(steps(4)).state())


@pytest.mark.slow
def test_a_changed_tokenizer_is_refused(toy, tmp_path):
    model = shutil.copytree(toy.model, tmp_path / "model")
    run = toy.train(BY_DEFAULT, f"model.path={model}")
    tokens = list(tiny.TOKENS)
    tokens[-1], tokens[-2] = tokens[-2], tokens[-1]
    tiny.tokenizer(tokens=tokens).save_pretrained(model)
    with pytest.raises(ConfigError, match="content of the tokenizer has changed"):
        toy.train(BY_DEFAULT, steps(3), f"model.path={model}", folder=run.folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("chat_template.jinja", "a:", "u:", "the chat template"),
        ("config.json", "1e-06", "0.1", "the model's config.json"),
    ],
)
def test_an_edited_file_of_the_model_is_refused(toy, evaluated, tmp_path, name, old, new, words):
    model = shutil.copytree(toy.model, tmp_path / "model")
    changes = f"{BY_DEFAULT} {validating(toy)} model.path={model}"
    run = toy.train(changes)
    (model / name).write_text((model / name).read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"content of {words} has changed"):
        toy.train(changes, steps(3), folder=run.folder)
    with pytest.raises(ConfigError, match=f"content of {words} has changed"):
        evaluated(run.folder / "global_step_2")
    assert evaluated(run.folder)[MEAN] == run.series(MEAN)[-1]


@pytest.mark.slow
def test_eval_refuses_what_has_changed_since_the_run(toy, evaluated, tmp_path, monkeypatch):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.prompts())
    monkeypatch.setenv("LENGTH", "12")
    changes = f"data.val_files={rows} data.max_response_length=${{oc.env:LENGTH}}"
    run = toy.train(changes, f"trainer.metric_for_best_model={MEAN}")
    assert evaluated(run.folder)[MEAN] == run.series(MEAN)[-1]
    monkeypatch.setenv("LENGTH", "2")
    tiny.write_rows(rows, tiny.prompts()[:3])
    with pytest.raises(ConfigError, match="(?s)data.val_files again.*max_response_length again"):
        evaluated(run.folder)
    assert MEAN in evaluated(run.folder, f"data.val_files={rows}", "data.max_response_length=2")
    with pytest.raises(ConfigError, match="Give data.val_files"):
        evaluated(shutil.copytree(run.folder / "best", tmp_path / "copy"))


def test_a_run_of_the_first_version_keeps_its_defaults(toy):
    strategy = "trainer.v1.sampler.max_off_policy_strategy"
    run = toy.train("trainer.save_freq=1", steps(1), f"reward.timeout_score=0 {strategy}=drop")
    manifest = json.loads((run.folder / "global_step_1/checkpoint.json").read_text())
    del manifest["fingerprints"]
    harness.write_json(run.folder / "global_step_1/checkpoint.json", manifest)
    for count in (2, 3):
        toy.train(BY_DEFAULT, steps(count), f"{strategy}=wait", folder=run.folder)
        assert run.config["reward"]["timeout_score"] == 0
        assert run.config["trainer"]["v1"]["sampler"]["max_off_policy_strategy"] == "wait"


# Branches


@pytest.mark.parametrize("more", harness.cases(["", LORA, ASYNC], quick=[""]))
def test_a_branch_leaves_its_parent_alone_and_can_be_restarted(toy, failing_in, capsys, more):
    folder, branch = toy.folder(), toy.folder()
    validation = f"{validating(toy)} trainer.validation_data_dir={folder}/val"
    parent = toy.train(more, validation, "trainer.save_freq=1", steps(4), folder=folder)
    before = contents(folder)
    command = [f"--config-path={folder}", "--config-name=config", BY_DEFAULT]
    command += [f"trainer.default_local_dir={branch}", *branch_of(folder / "global_step_1").split()]

    with failing_in(4):
        harness.train(command)
    assert saved(branch) == [3] and contents(folder) == before
    shutil.rmtree(folder / "global_step_1")
    run = harness.train(command)
    assert f"Resuming from {branch}/global_step_3" in capsys.readouterr().err
    assert_same_tensors(run.state(), parent.state())
    assert [run.rollouts(step) for step in (2, 3, 4)] == [parent.rollouts(s) for s in (2, 3, 4)]
    assert len(list(branch.glob("val/*.jsonl"))) == 4
    harness.train(command)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="another run writes its samples to"):
        harness.train([*command, f"trainer.rollout_data_dir={folder}/rollouts"])


@pytest.mark.slow
def test_a_branch_is_not_mistaken_for_one_from_other_weights(toy, failing_in, tmp_path):
    shared = f"trainer.rollout_data_dir={tmp_path}/samples"
    parent, branch = toy.train("trainer.save_freq=2", shared), toy.folder()
    samples = contents(tmp_path / "samples")
    command = [f"--config-path={parent.folder}", "--config-name=config", steps(5)]
    command += [f"trainer.default_local_dir={branch}"]
    command += branch_of(parent.folder / "global_step_2").split()
    with failing_in(4):
        harness.train(command)
    assert contents(tmp_path / "samples") == samples and (branch / "rollouts/3.jsonl").exists()

    shutil.rmtree(parent.folder)
    toy.train("trainer.save_freq=2 trainer.seed=1", folder=parent.folder)
    with pytest.raises(ConfigError, match="would mix"):
        harness.train(command)


@pytest.mark.slow
def test_a_changed_batch_size_is_refused_with_the_way_to_branch(toy):
    run = toy.train("trainer.save_freq=2")
    changes = f"trainer.save_freq=2 {steps(3)} data.train_batch_size=6"
    with pytest.raises(ConfigError, match="train_batch_size was 4.*resume_mode=resume_path"):
        toy.train(changes, folder=run.folder)
    toy.train(changes, branch_of(run.folder / "global_step_2"), folder=run.folder)
    assert len(run.rollouts(3)) == 18


# Nothing that the user names is ignored


@pytest.mark.parametrize(
    ("named", "switch", "off"),
    [
        ("rollout.multi_turn.environment.path=game.py", "rollout.multi_turn.enable", "false"),
        ("rollout.multi_turn.function_tool_path=tools.py", "rollout.multi_turn.enable", "false"),
        ("reward.reward_model.model_path=judge", "reward.reward_model.enable", "false"),
        ("distillation.teacher_models.big.model_path=big", "distillation.enabled", "false"),
        ("trainer.resume_from_path=.", "trainer.resume_mode", "auto"),
        ("skip.rollout.steps=[1]", "skip.rollout.enable", "false"),
    ],
)
def test_an_input_whose_switch_was_forgotten_is_refused(toy, tmp_path, named, switch, off):
    with pytest.raises(ConfigError, match=f"would be ignored.* Set {switch}="):
        toy.prepare(named)
    setup = toy.prepare(named, f"{switch}={off}")

    (tmp_path / "config.yaml").write_text(to_yaml(setup.config))
    stored = [f"--config-path={tmp_path}", "--config-name=config"]
    assert train_ppo.prepare(config.from_command_line(stored)).config == setup.config
    with pytest.raises(ConfigError, match="would be ignored"):
        train_ppo.prepare(config.from_command_line([*stored, named]))


@pytest.mark.parametrize("listed", ["[1,3]", "[0]"])
def test_a_profile_of_a_step_that_never_comes_is_refused(toy, listed):
    with pytest.raises(ConfigError, match="global_profiler.steps lists .* 1 to 2"):
        toy.prepare(f"global_profiler.steps={listed}")
