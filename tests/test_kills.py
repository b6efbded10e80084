"""A run that is killed again and again ends as an unbroken one does."""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import harness
import pytest
from harness import ROOT, execute, torchrun_command
from safetensors.torch import load_file

pytestmark = pytest.mark.slow


def children_of(process):
    listed = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for file in listed for pid in file.read_text().split()]


def test_thirty_kills_change_nothing(toy):
    """Half of the kills wait for a save to begin. The others fall anywhere in a step."""
    changes = f"""{toy.ppo} algorithm.filter_groups.enable=true trainer.total_training_steps=60
        trainer.save_freq=1 trainer.max_actor_ckpt_to_keep=2"""
    unbroken, folder, draw = toy.launch(2, {"": changes})[""], toy.folder(), random.Random(0)

    def command(number):
        background = f"actor.checkpoint.async_save={number % 4 >= 2}"
        arguments = toy.arguments(changes, background, folder=folder)
        return torchrun_command(2, ROOT / "train_ppo.py", *arguments)

    def is_saving():
        return any(folder.glob(".partial-global_step_*"))

    during_saves = 0
    for number in range(30):
        (folder / "config.yaml").unlink(missing_ok=True)  # it comes back just before the first step
        with subprocess.Popen(
            command(number), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as launcher:
            while not (folder / "config.yaml").exists():
                assert launcher.poll() is None
                time.sleep(0.01)
            ranks = children_of(launcher)
            time.sleep(draw.uniform(0, 1.5))
            while number % 2 and not is_saving():
                assert launcher.poll() is None
                time.sleep(0.001)
            time.sleep(draw.uniform(0, 0.03))
            for pid in ranks:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            assert launcher.wait(120) != 0
        during_saves += is_saving()
    print(f"30 kills, {during_saves} of them during a save; on disk: {sorted(os.listdir(folder))}")

    assert during_saves >= 10 and execute(command(0)).returncode == 0
    weights = (load_file(each / "hf/model.safetensors") for each in (folder, unbroken.folder))
    harness.assert_same_tensors(*weights)
    assert harness.Run(folder).untimed_metrics() == unbroken.untimed_metrics()
