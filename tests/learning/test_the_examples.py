"""The examples and recipes of one turn learn, on real models."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import harness
import pytest
from harness import ROOT, execute
from real_runs import train

pytestmark = pytest.mark.slow


def install_apart(package, folder):
    """Install what this environment lacks of a package into a new one. Return its site-packages."""
    venv.create(folder)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    (site_packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", package], check=True)
    return site_packages


def test_the_manuals_whole_project(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(install_apart("reasoning-gym", tmp_path / "venv")))
    for name in ("examples", "train_ppo.py"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = f"PATH={Path(sys.executable).parent}:$PATH\n"
    script = path + harness.code_in("experiments.md", "examples/project/task.py")
    result = execute(["bash", "-ec", script], timeout=3600, cwd=tmp_path)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-4000:]
    for seed in "012":
        run = harness.Run(tmp_path / "runs/project/grpo" / seed)
        levels = [run.series(f"val-core/level {level}/reward/mean@4") for level in range(4)]
        assert sum(each[-1] - each[0] for each in levels) > 0
    assert "Across seeds" in (tmp_path / "runs/project/report.html").read_text()


def test_smolvlm_learns_to_count(tmp_path):
    run = train(1, tmp_path, "--config-path examples --config-name count_dots")
    accuracy = run.series("val-core/arithmetic/reward/mean@1")
    assert accuracy[-1] - accuracy[0] >= 0.2


def test_a_base_model_learns_to_compare_numbers(tmp_path):
    run = train(1, tmp_path, "--config-path examples --config-name smaller_number")
    assert run.series("reward/well_formed/mean")[0] > 0.85  # so the format leaves little to gain
    accuracy = run.series("val-core/default/reward/mean@1")
    assert accuracy[0] < 0.6 and accuracy[-1] >= 0.85


@pytest.mark.parametrize("recipe", ["gsm8k_grpo", "gsm8k_ppo"])
def test_gsm8k_on_two_ranks_through_vllm(tmp_path, gsm8k, recipe):
    # The model seldom solves a problem, and GRPO needs a gradient for the sync to be tested.
    more = "rollout.n=2 actor.entropy_coeff=0.001" if recipe == "gsm8k_grpo" else ""
    run = train(
        2,
        tmp_path,
        f"""--recipe {recipe} --rollout.name vllm model.path=HuggingFaceTB/SmolLM2-135M-Instruct
        model.dtype=float32 data.train_files={gsm8k}/train.jsonl data.val_files={gsm8k}/test.jsonl
        data.train_max_samples=64 data.val_max_samples=2 data.train_batch_size=2
        data.max_response_length=32 actor.ppo_mini_batch_size=2 trainer.total_training_steps=3
        trainer.save_freq=-1 {more}""",
    )
    assert min(run.series("actor/grad_norm")) > 0
    assert max(run.series("rollout_corr/logprob_diff_max")) < 1e-3
