"""What was written against the first release keeps working: forks, names, settings and metrics."""

import dataclasses
import functools
import importlib
import inspect
import json
import sys

import harness
import pytest
import torch
from released import FORK, RECORD, REFERENCE, stored_jobs
from replay import assert_replays
from safetensors.torch import load_file

import config
import rollout
import train_ppo
import workers
from picoverl import _compat
from picoverl.settings import schema

NAMES = json.loads((RECORD / "names.json").read_text())


@pytest.fixture(scope="module")
def old_fork(toy):
    """The release's seven files, unchanged, on today's package."""
    jobs = stored_jobs(toy) | {
        "conversation": toy.game,
        "distillation": f"{toy.teacher} distillation.distillation_loss.loss_mode=forward_kl_topk",
        "adapter": f"model.lora_adapter_path={toy.adapter} actor.use_kl_loss=true",
        "layout": "actor.fsdp_config.optimizer_offload=true reward.num_workers=1",
    }
    ranks = 1 if torch.cuda.device_count() == 1 else 2
    jobs["layout"] += f" actor.ulysses_sequence_parallel_size={ranks}"
    return toy.launch(ranks, jobs, stages=FORK)


def assert_as_on_record(run, name):
    first = load_file(REFERENCE / "checkpoint_v1/model/model.safetensors")
    stored, state = load_file(RECORD / f"{name}.safetensors"), run.state()
    assert harness.relative_error({key: state[key] for key in stored}, stored) < 1e-5
    moves = [
        {key: weights[f"actor/weight/model.{key}"] - first[key] for key in first}
        for weights in (state, stored)
    ]
    assert harness.relative_error(*moves) < 2e-3
    for line, expected in zip(
        run.metrics, harness.read_jsonl(RECORD / f"{name}.jsonl"), strict=True
    ):
        assert expected.keys() <= line.keys()
        exact = {k: x for k, x in expected.items() if not k.startswith(("timing_s/", "perf/"))}
        assert {key: line[key] for key in exact} == pytest.approx(exact, rel=1e-3, abs=1e-4)


@pytest.mark.device
@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_an_old_fork_trains_to_the_stored_weights(old_fork, name):
    assert_as_on_record(old_fork[name], name)


@pytest.mark.device
@pytest.mark.parametrize("name", ["conversation", "distillation", "adapter", "layout"])
def test_an_old_forks_other_runs_replay(toy, old_fork, name):
    assert_replays(old_fork[name], toy.adapter if name == "adapter" else None)


@pytest.mark.device
@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_todays_files_train_to_them_too_and_resume_the_old_forks_run(toy, old_fork, name):
    job = stored_jobs(toy)[name]
    assert_as_on_record(toy.train(job), name)
    start = f"trainer.resume_from_path={old_fork[name].folder}/global_step_1"
    resumed = toy.train(job, "trainer.resume_mode=resume_path", start)
    assert harness.relative_error(resumed.state(), old_fork[name].state()) < 1e-5


@pytest.mark.parametrize("module", NAMES)
def test_every_name_and_parameter_is_still_there(module):
    for name, parameters in NAMES[module].items():
        *owners, last = name.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        assert hasattr(owner, last) or last in owner.__annotations__, name
        if parameters and callable(function := getattr(owner, last)):
            present = {"self", "cls", *inspect.signature(function).parameters}
            assert set(parameters) <= present, name


def test_every_setting_is_still_there_with_its_default():
    stored = json.loads((RECORD / "settings.json").read_text())
    present = schema.settings(config.from_command_line(["data.train_files=x"]).config)
    stored["rollout.multi_turn.format"] = "auto"  # which is hermes wherever that was right
    # Still greedy, unless several samples are asked for.
    stored |= {f"rollout.val_kwargs.{name}": None for name in ("do_sample", "temperature")}
    assert {key: schema.to_tree(present[key].default) for key in stored} == stored


def test_an_old_path_gives_the_same_module_and_help_needs_no_torch():
    for old, new in _compat.MOVED.items():
        module = importlib.import_module(f"picoverl.{old}")
        assert module is importlib.import_module(f"picoverl.{new}")
        assert module.__spec__.name == f"picoverl.{new}"
    code = """import sys, config
from picoverl import cli, schema
try:
    config.from_command_line(["--help"])
finally:
    assert cli.main and "torch" not in sys.modules"""
    for stages in (harness.ROOT, FORK):
        result = harness.execute([sys.executable, "-c", code], cwd=stages, stages=stages)
        assert result.returncode == 0 and "--actor.optim.lr" in result.stdout, result.stderr


@pytest.mark.device
def test_a_program_that_subclasses_todays_files_by_the_old_names(toy, monkeypatch):
    seen = []

    class Conversation(rollout.Conversation):
        def say(self, response):
            seen.append("say")
            super().say(response)

    class Teachers(workers.Teachers):
        def grade(self, batch):
            seen.append("grade")
            return super().grade(batch)

    class Actor(workers.Actor):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.optimizer = torch.optim.SGD(self.parameters, 1e-3, momentum=0.9)

        def backward(self, mini, names, objective, rows):
            if rows.any():
                return self.backward_whole_batch(mini, names, objective)
            return super().backward(mini, names, objective, rows)

    class Trainer(train_ppo.Trainer):
        def step(self, before):
            assert self.engine.counterpart is dataclasses.replace(self.setup).counterpart
            assert dataclasses.replace(self.setup, counterpart=None).interaction is None
            assert (self.actor.team_size, self.setup.policy.skeleton().device.type) == (1, "meta")
            return super().step(before)

    monkeypatch.setattr(rollout, "Conversation", Conversation)
    for cls in (Teachers, Actor, Trainer):
        monkeypatch.setattr(train_ppo, cls.__name__, cls)
    run = toy.train(toy.game, toy.teacher)
    assert set(seen) == {"say", "grade"} and min(run.series("actor/grad_norm")) > 0
    assert {name.split("/")[1] for name in run.state()} >= {"weight", "momentum_buffer"}
