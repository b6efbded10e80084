"""A wheel and a git URL install without vLLM, and work from a folder outside the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import forks
import harness
import pytest
from harness import ROOT
from safetensors.torch import load_file

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install(toy, tmp_path, source):
    home, work = tmp_path / "env", tmp_path / "work"
    work.mkdir()
    for name in ("config.py", "data.py", "workers.py"):
        (work / name).write_text("raise RuntimeError('this file is not for picoverl')")
    environment = {k: x for k, x in harness.environment().items() if k != "PYTHONPATH"}

    def run(*command, status=0, cwd=work):
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr[-3000:]
        return result.stdout + result.stderr

    run(sys.executable, "-m", "venv", home)
    if source == "wheel":
        run("git", "clone", ROOT, tmp_path / "clone")
        run(home / "bin/pip", "wheel", "--no-deps", "-w", tmp_path, tmp_path / "clone")
        run(home / "bin/pip", "install", next(tmp_path.glob("*.whl")))
    else:
        run(home / "bin/pip", "install", f"picoverl[report] @ git+file://localhost{ROOT}")
    packages = Path(sysconfig.get_path("purelib", vars={"base": home, "platbase": home}))
    assert not {"config.py", "data.py", "workers.py", "configs", "tests"} & {*os.listdir(packages)}

    picoverl, folder = home / "bin/picoverl", work / "run"
    arguments = toy.arguments("rollout.name=auto trainer.save_freq=2", folder=folder)
    assert "rollouts on hf" in run(picoverl, "train", *arguments)
    assert "pip install 'vllm" in run(picoverl, "train", *arguments, "rollout.name=vllm", status=2)
    assert "adv_estimator: grpo" in run(picoverl, "train", "--recipe", "dapo", "--cfg", "job")
    run(picoverl, "export", folder / "global_step_2", "exported")
    weights = [load_file(path / "model.safetensors") for path in (work / "exported", folder / "hf")]
    harness.assert_same_tensors(*weights)
    assert "ok " in run(picoverl, "self-check")
    if source == "wheel":
        assert "pip install matplotlib" in run(picoverl, "report", folder, status=2)
    else:
        run(picoverl, "report", folder)
        assert "Training reward" in (work / "report.html").read_text()

    run(picoverl, "fork", "mine")
    fork = work / "mine"
    assert not (fork / "picoverl/stages").exists()
    forks.apply(fork, ("train_ppo.py", "return train(setup", "print('edited'); return train(setup"))
    output = run(picoverl, "train", *toy.arguments(), cwd=fork)
    assert "edited" in output and f"Running the fork in {fork}." in output

    # The fork needs nothing of the installed package.
    run(home / "bin/pip", "uninstall", "-y", "picoverl")
    run(home / "bin/pip", "install", "-r", "picoverl-fork.txt", cwd=fork)
    assert "edited" in run(home / "bin/python", fork / "train_ppo.py", *toy.arguments())


def test_the_oldest_torch_and_transformers(tmp_path):
    """Run the device tests on the built-in engine. This downloads a few gigabytes."""
    python = tmp_path / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    packages = ["torch==2.11.0", "transformers==5.17.*", "pytest", "pytest-xdist", "hypothesis"]
    packages += ["torchvision", "-e", f"{ROOT}[lora,video]"]
    subprocess.run([python, "-m", "pip", "install", *packages], check=True)
    tests = [python, "-m", "pytest", "-n", "2", "--dist", "loadfile", "-m", "device and not slow"]
    result = harness.execute(tests, timeout=3600)
    assert result.returncode == 0, result.stdout[-6000:]
