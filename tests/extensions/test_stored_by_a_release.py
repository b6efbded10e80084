"""The LoRA checkpoint and the rollout dump that the second release wrote still open."""

import shutil
from unittest import mock

import harness
import pytest

import rollout


def test_a_lora_checkpoint_resumes(second_release):
    shutil.copytree("stored/lora/global_step_2", "lora/global_step_2")
    run = harness.train(["--config-path=lora/global_step_2", "--config-name=config"])
    harness.assert_as_stored(run, second_release / "lora", first_step=3)


def test_a_rollout_dump_is_trained_on_without_generating(second_release):
    shutil.copytree("stored/dump", "dump")
    with mock.patch.object(rollout.Engine, "generate", side_effect=AssertionError("generated")):
        run = harness.train(["--config-path=stored/dumping", "--config-name=config"])
    stored = harness.read_jsonl(second_release / "dumping" / "1.jsonl")
    for sample, expected in zip(run.rollouts(1), stored, strict=True):
        assert sample.pop("advantages") == pytest.approx(expected.pop("advantages"), abs=1e-5)
        # Which weights drew a loaded sample is unknown.
        assert sample == expected | {"policy_versions": [-1] * len(sample["response_ids"])}
