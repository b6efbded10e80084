"""The `picoverl` command."""

import functools
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import tyro

from picoverl.errors import ConfigError, did_you_mean, exit_on_config_error

HERE = Path(__file__).parents[1]  # the package
# A wheel keeps the stage files in here, so that their plain names shadow nobody's modules.
STAGES = HERE / "stages" if (HERE / "stages").is_dir() else HERE.parent
FORKED = (
    "train_ppo.py", "config.py", "data.py", "rollout.py", "rewards.py", "algos.py", "workers.py",
    "configs",
)  # fmt: skip
QUESTIONS = ("-h", "--help", "--cfg", "--explain", "--check")
USAGE = """usage: picoverl COMMAND [ARGUMENTS]

  train        train on every local GPU, or on one CPU rank; takes the settings of train_ppo.py
  eval         print the validation metrics of a model, a checkpoint or a run
  serve        start `vllm serve MODEL [OPTIONS]` as rollout.server_urls needs it
  doctor       check that this machine can train, on a tiny model
  report       write an HTML page about one run or several
  export       turn a checkpoint into a Hugging Face folder
  self-check   check every registered advantage estimator and loss
  fork         copy the stage files and configs/ to a folder, for editing

Each has a --help."""


def train(arguments: list[str]) -> None:
    script = [str(STAGES / "train_ppo.py"), *arguments]
    if not any(word.partition("=")[0] in QUESTIONS for word in arguments):
        import torch.distributed.run

        if torch.cuda.device_count() > 1:
            # Time to finish a step and save, after a signal. An older torchrun ignores it.
            os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")
            options = ["--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=gpu"]
            torch.distributed.run.main([*options, "--", *script])
            return
    os.execv(sys.executable, [sys.executable, *script])  # one rank needs no launcher


def self_check() -> None:
    """Check the installed estimators and losses. In a fork, run `python algos.py`."""
    os.execv(sys.executable, [sys.executable, str(STAGES / "algos.py")])


def fork(folder: Path, /) -> None:
    """Copy the stage files and configs/ to a folder, for editing.

    Args:
        folder: Where to put them. Nothing in it is overwritten.
    """
    folder = folder.expanduser()
    if taken := [name for name in FORKED if os.path.lexists(folder / name)]:
        raise ConfigError(f"{folder} already has {', '.join(taken)}. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in FORKED:
            copy = shutil.copytree if (STAGES / name).is_dir() else shutil.copyfile
            copy(STAGES / name, folder / name)
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error}. Name another folder.") from None
    print(f"Copied to {folder}. There, edit a file and run: torchrun train_ppo.py")


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    run = functools.partial(tyro.cli, args=arguments, prog=f"picoverl {name}")
    with exit_on_config_error():
        if name in ("-h", "--help"):
            print(USAGE)
        elif name == "train":
            train(arguments)
        elif name == "eval":
            from picoverl.cli.evaluate import evaluate

            evaluate(arguments)
        elif name == "serve":
            if not importlib.util.find_spec("vllm"):
                raise ConfigError("picoverl serve needs vLLM. Run `pip install vllm==0.32.0`.")
            os.execv(
                sys.executable, [sys.executable, "-m", "picoverl.cli.serve", *arguments]
            )
        elif name == "doctor":
            from picoverl.cli.doctor import doctor

            run(doctor)
        elif name == "report":
            from picoverl.cli.report import report

            run(report)
        elif name == "export":
            from picoverl.cli.export import export

            run(export)
        elif name == "fork":
            run(fork)
        elif name == "self-check":
            run(self_check)
        else:
            known = ("train", "eval", "serve", "doctor", "report", "export", "self-check", "fork")
            raise ConfigError(f"There is no command {name}.{did_you_mean(name, known)}\n{USAGE}")
