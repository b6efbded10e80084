"""`picoverl eval TARGET [SETTINGS]`: a validation's metrics, as one JSON object."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from picoverl import distributed
from picoverl.cli.in_python import stage_files
from picoverl.errors import ConfigError
from picoverl.run import checkpoints
from picoverl.run import earlier
from picoverl.run import folder
from picoverl.extensions.model_parallel import settings
from picoverl.settings import schema
from picoverl.settings import unused

USAGE = """usage: picoverl eval TARGET [SETTINGS]

Print the validation metrics of TARGET as one JSON object. Nothing is written in it.

  TARGET     a model; or a checkpoint or a run folder, which bring their settings. A run stands for
             its newest checkpoint, or else its hf/
  SETTINGS   those of train_ppo.py, such as data.val_files=test.parquet rollout.val_kwargs.n=8"""

# What a run's settings say of its own job is not wanted here, unless it is given anew.
_LAYOUT = ("actor", "ref", "critic")
OF_THE_JOB = [
    *(f"trainer.{name}=null" for name in ("nnodes", "n_gpus_per_node", "validation_data_dir")),
    *(f"{role}.ulysses_sequence_parallel_size=1" for role in _LAYOUT),
    *(f"{section}.fsdp_size=-1" for section in unused.FSDP_SECTIONS),
    *(
        f"{x}.{y}.{name}=1"
        for x in _LAYOUT
        for y in layouts.AXES
        for name in layouts.AXES[y].values()
    ),
    *(f"{role}.torchtitan.data_parallel_shard_size=1" for role in _LAYOUT),
    *(f"{role}.veomni.fsdp_size=-1" for role in _LAYOUT),
    "rollout.tensor_model_parallel_size=1",
]


def _source(target: str) -> tuple[list[str], dict[str, Any]]:
    """The arguments that go before the user's, and the settings that no argument can change."""
    path, fixed = Path(target).expanduser(), {"trainer.resume_mode": "disable"}
    if not ((path / "config.yaml").is_file() or (path / checkpoints.MANIFEST).is_file()):
        return ["--model.path", target], fixed
    found = [path] if (path / checkpoints.MANIFEST).is_file() else checkpoints.in_folder(path)
    arguments = [f"--config-path={path}", "--config-name=config", *OF_THE_JOB]
    if found:
        start = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(found[-1])}
        return arguments, start
    if not (path / "hf").is_dir():
        raise ConfigError(f"The run {target} has no checkpoint and no hf/ yet. Name a model.")
    return arguments, fixed | folder.settings_for(path / "hf")


@contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """Also that of libraries and of scorers' processes."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def evaluate(arguments: list[str]) -> None:
    if {"-h", "--help"} & {*arguments}:
        return print(USAGE)
    if not arguments or arguments[0].startswith("-"):
        raise ConfigError(f"Name what to evaluate.\n{USAGE}")
    first, fixed = _source(arguments[0])
    with stage_files() as train_ppo, _output_to_standard_error():
        command = train_ppo.settings.from_command_line(
            [*first, *arguments[1:], "trainer.val_only=true"]
        )
        if command.sweep:
            raise ConfigError("--multirun is for training. Evaluate each setting in turn.")
        distributed.start(command.config.trainer.nccl_timeout)
        scratch = distributed.on_first_rank(lambda: tempfile.mkdtemp(prefix="picoverl-eval-"))
        fixed |= {"trainer.default_local_dir": scratch, "trainer.rollout_data_dir": None}
        fixed |= {
            "trainer.logger": (),
            "trainer.save_freq": -1,
            "trainer.metric_for_best_model": None,
        }
        given = [
            key for key in command.given if any(key in word.replace("-", "_") for word in arguments)
        ]
        try:
            train_ppo.main(
                replace(command, config=schema.replaced(command.config, fixed), given=given)
            )
            lines = (
                earlier.read_metrics(Path(scratch, "metrics.jsonl"))
                if distributed.rank() == 0
                else {}
            )
        finally:
            if distributed.rank() == 0:
                shutil.rmtree(scratch)
    for line in lines.values():
        print(json.dumps({name: x for name, x in line.items() if not name.startswith("timing_s/")}))
