"""Trains real models under torchrun, for the tests of learning."""

from harness import ROOT, Run, execute, torchrun_command


def train(ranks, folder, arguments):
    words = [*arguments.split(), f"trainer.default_local_dir={folder}"]
    result = execute(torchrun_command(ranks, ROOT / "train_ppo.py", *words), timeout=3600)
    print(result.stdout)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr[-4000:]
    return Run(folder)
