"""What earlier releases stored still opens, and today's code trains to the weights that they did.

The folders in tests/reference were written by those releases, and must never be made anew.
"""

import functools
import json
import shutil
import sys

import harness
import pytest
from safetensors.torch import load_file

import config
import data
from picoverl.run import resume
from picoverl.run.identity import FORMER_DEFAULTS
from picoverl.settings import schema

REFERENCE = harness.ROOT / "tests" / "reference"
MODEL = REFERENCE / "checkpoint_v1" / "model"
DATA = REFERENCE / "checkpoint_v1" / "train.jsonl"


@pytest.mark.device
@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_a_run_trains_to_the_first_releases_weights(toy, name, monkeypatch):
    # That release skipped the rows that filled no batch.
    monkeypatch.setattr(data, "Stream", functools.partial(data.Stream, skips_remainder=True))
    changes = {"grpo": "actor.use_kl_loss=true", "ppo": f"{toy.ppo} critic.model.path={MODEL}"}
    files = f"model.path={MODEL} data.train_files={DATA} data.val_files={DATA}"
    run = toy.train(changes[name], files, "trainer.save_freq=1")

    stored, state = load_file(REFERENCE / f"release_v1/{name}.safetensors"), run.state()
    assert harness.relative_error({key: state[key] for key in stored}, stored) < 1e-5
    first = load_file(MODEL / "model.safetensors")
    moves = [
        {key: weights[f"actor/weight/model.{key}"] - first[key] for key in first}
        for weights in (state, stored)
    ]
    assert harness.relative_error(*moves) < 2e-3
    harness.assert_stored_metrics(run.metrics, REFERENCE / f"release_v1/{name}.jsonl")


@pytest.mark.parametrize("checkpoint", ["global_step_2", None], ids=["resumed", "repeated"])
def test_the_second_releases_checkpoint_and_config_reach_its_weights(second_release, checkpoint):
    shutil.copytree("stored/ppo/global_step_2", "settings")
    if checkpoint:
        shutil.copytree("stored/ppo/global_step_2", f"ppo/{checkpoint}")
    run = harness.train(["--config-path=settings", "--config-name=config"])
    first_step = 3 if checkpoint else 1
    harness.assert_as_stored(run, second_release / "ppo", first_step)


def test_only_a_run_that_a_release_began_keeps_its_former_defaults(second_release):
    def sampler(*arguments):
        command = config.from_command_line(["data.train_files=train.jsonl", *arguments])
        return resume.with_former_defaults(command).config.trainer.v1.sampler

    begun = f"trainer.default_local_dir={second_release}/colocate_async"
    stated = "trainer.v1.sampler.max_off_policy_strategy=wait"
    assert sampler(begun).max_off_policy_strategy == "drop"
    assert sampler(begun, stated).max_off_policy_strategy == "wait"
    assert sampler(begun, "trainer.resume_mode=disable").max_off_policy_strategy == "wait"
    assert sampler("trainer.default_local_dir=new").max_off_policy_strategy == "wait"


def test_every_setting_is_still_there_with_its_default():
    stored = json.loads((REFERENCE / "release_v1" / "settings.json").read_text())
    present = schema.settings(config.from_command_line(["data.train_files=x"]).config)
    stored["rollout.multi_turn.format"] = "auto"  # which is hermes wherever that was right
    # Still greedy, unless several samples are asked for.
    stored |= {f"rollout.val_kwargs.{name}": None for name in ("do_sample", "temperature")}
    stored |= {
        key: new for key, (old, new) in FORMER_DEFAULTS.items() if stored.get(key, ...) == old
    }
    stored["trainer.save_freq"] = None
    assert {key: schema.to_tree(present[key].default) for key in stored} == stored


def test_help_needs_no_torch():
    code = """import sys, config
try:
    config.from_command_line(["--help"])
finally:
    assert "torch" not in sys.modules"""
    result = harness.execute([sys.executable, "-c", code])
    assert result.returncode == 0 and "--actor.optim.lr" in result.stdout, result.stderr
