"""The newest accepted vLLM, torch and transformers train, in an environment of their own.

Building it downloads several gigabytes. PICOVERL_NEWEST may name a ready one. vLLM's Triton kernels
run in an interpreter, on the CPU, so the jobs are very small.
"""

import importlib.metadata
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import harness
import pytest
import tiny
import tiny_families
from async_runs import COLOCATED, assert_replays_with_stale_tokens
from engines import VLLM
from packaging.requirements import Requirement
from packaging.version import Version
from replay import Replay, assert_replays
from tiny_mtp import assert_replays_with_head

pytestmark = pytest.mark.slow
IS_INSIDE = "PICOVERL_IS_IN_NEWEST" in os.environ
inside = pytest.mark.skipif(not IS_INSIDE, reason="the first test runs this in its environment")
SMALL = f"{VLLM} rollout.n=2 data.max_response_length=4"


@pytest.mark.skipif(IS_INSIDE, reason="this is that environment")
def test_in_an_environment_of_the_newest_releases(tmp_path):
    home = Path(os.environ.get("PICOVERL_NEWEST", tmp_path / "env"))
    python = home / "bin/python"
    if "PICOVERL_NEWEST" not in os.environ:
        clone = tmp_path / "clone"  # an editable install writes beside the source
        subprocess.run(["git", "clone", harness.ROOT, clone], check=True)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "scripts/install.py", "--newest"], cwd=clone, check=True)
    variables = harness.environment() | {"PICOVERL_IS_IN_NEWEST": "1", "CUDA_VISIBLE_DEVICES": ""}
    tests = [python, "-m", "pytest", "-m", "slow", f"--basetemp={tmp_path}/tests", __file__]
    tests.append("tests/extensions/test_routed_engines.py::test_the_runner_that_a_gpu_uses")
    subprocess.run([*tests, "--durations=0"], cwd=harness.ROOT, env=variables, check=True)


@inside
@pytest.mark.parametrize("package", ["vllm", "torch", "transformers"])
def test_the_release_is_the_last_accepted(package):
    project = tomllib.loads((harness.ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["vllm"]
    (accepted,) = [each.specifier for each in map(Requirement, lines) if each.name == package]
    installed = Version(importlib.metadata.version(package))
    assert installed in accepted and f"{installed.major}.{installed.minor + 1}" not in accepted


@inside
# The first has experts, as vLLM makes its process groups once, and one of them only for those.
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama", "qwen3_5"])
def test_a_family_replays(toy, tmp_path, family):
    path = tiny.save(tmp_path, tiny.model(family))
    assert_replays(toy.train(SMALL, f"model.path={path}"))


@inside
def test_a_family_that_vllm_runs_through_transformers(toy, tmp_path):
    path = tiny.save(tmp_path, tiny_families.model("smollm3", head_dim=32))
    run = toy.train(SMALL, f"model.path={path}")
    Replay(run)  # which compares the engine's log-probabilities with the model's own
    assert max(run.series("rollout_corr/logprob_diff_max")) < 1e-4


@inside
def test_paused_samples_replay(toy):
    run = toy.train(SMALL, COLOCATED, "data.max_response_length=40 trainer.total_training_steps=3")
    assert_replays_with_stale_tokens(run)


@inside
def test_vllm_accepts_the_drafts_of_each_steps_head(toy):
    from extensions import test_mtp_drafting as drafting

    run = toy.train(drafting.DRAFTS, drafting.dense(toy), SMALL, "data.max_response_length=8")
    assert_replays_with_head(run, kind=drafting.WithDrafts)
    assert min(run.series(drafting.FIRST_RATE)) > 0


@inside
def test_lora_replays(toy):
    assert_replays(toy.train(SMALL, f"model.lora_adapter_path={toy.adapter}"), toy.adapter)


@inside
def test_top_k_and_top_p_replay(toy):
    run = toy.train(SMALL, "rollout.top_k=8 rollout.top_p=0.8")
    assert_replays(run)
    assert 1 < max(len(ids) for sample in run.rollouts(1) for ids in sample["kept_ids"]) <= 8


@inside
@pytest.mark.parametrize("case", ["qwen3_5 image", "gemma3 image", "qwen2_5_vl video"])
def test_media_replay(toy, case):
    from extensions import test_media

    run = toy.train(test_media.job(toy, case), SMALL, "rollout.n=3")
    test_media.assert_replays(run)


@inside
def test_tensor_parallelism_in_the_trainer_and_in_vllm_replays(toy):
    from extensions.test_model_parallel import under

    split = f"{SMALL} rollout.tensor_model_parallel_size=2"
    mixture = f"model.path={toy.family('qwen3_moe')} {under('megatron', tensor=2, expert=2)}"
    jobs = {"mixture": f"{split} {mixture}", "dense": f"{split} {under('megatron', tensor=2)}"}
    for run in toy.launch(2, jobs).values():
        assert_replays(run)
