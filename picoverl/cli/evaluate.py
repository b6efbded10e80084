"""`picoverl eval TARGET [SETTINGS]`: run one validation, and print its metrics as JSON."""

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
from picoverl.run.earlier import read_metrics
from picoverl.run.folder import settings_for
from picoverl.settings import schema

USAGE = """usage: picoverl eval TARGET [SETTINGS]

Print the validation metrics of TARGET as one JSON object. Nothing is written in TARGET.

  TARGET     a model, a checkpoint or a run folder. The last two bring their own settings. A run
             folder stands for its newest checkpoint, or else for its hf/
  SETTINGS   those of train_ppo.py, such as data.val_files=test.parquet rollout.val_kwargs.n=8"""

# These overrides undo how a run was laid out on its ranks. Each role has the second list's keys.
UNDO_LAYOUT = (
    "trainer.nnodes=null",
    "trainer.n_gpus_per_node=null",
    "rollout.tensor_model_parallel_size=1",
    "actor.fsdp_config.fsdp_size=-1",
    "ref.fsdp_config.fsdp_size=-1",
    "critic.fsdp.fsdp_size=-1",
    "reward.reward_model.fsdp_config.fsdp_size=-1",
    "distillation.fsdp_config.fsdp_size=-1",
)
UNDO_ROLE_LAYOUT = (
    "ulysses_sequence_parallel_size=1",
    "megatron.tensor_model_parallel_size=1",
    "megatron.expert_model_parallel_size=1",
    "megatron.context_parallel_size=1",
    "megatron.pipeline_model_parallel_size=1",
    "veomni.expert_parallel_size=1",
    "veomni.ulysses_parallel_size=1",
    "veomni.fsdp_size=-1",
    "torchtitan.tensor_parallel_size=1",
    "torchtitan.expert_parallel_size=1",
    "torchtitan.context_parallel_size=1",
    "torchtitan.pipeline_parallel_size=1",
    "torchtitan.data_parallel_replicate_size=1",
    "torchtitan.data_parallel_shard_size=1",
)


def evaluate(arguments: list[str]) -> None:
    if "-h" in arguments or "--help" in arguments:
        print(USAGE)
        return
    if not arguments or arguments[0].startswith("-"):
        raise ConfigError(f"Name what to evaluate.\n{USAGE}")
    target, *overrides = arguments
    defaults, fixed = _settings_of(target)

    with stage_files() as train_ppo, _stdout_to_stderr():
        words = [*defaults, *overrides, "trainer.val_only=true"]
        command = train_ppo.settings.from_command_line(words)
        if command.sweep:
            raise ConfigError("--multirun is for training. Evaluate each setting in turn.")
        # Warn of unused settings only if the user typed them, and not if a run's file has them.
        typed = " ".join(arguments).replace("-", "_")
        given = [key for key in command.given if key in typed]

        distributed.start(command.config.trainer.nccl_timeout)
        scratch = distributed.on_first_rank(lambda: tempfile.mkdtemp(prefix="picoverl-eval-"))
        fixed |= {
            "trainer.default_local_dir": scratch,
            "trainer.rollout_data_dir": None,
            "trainer.logger": (),
            "trainer.save_freq": -1,
            "trainer.metric_for_best_model": None,
        }
        lines = {}
        try:
            config = schema.replaced(command.config, fixed)
            train_ppo.main(replace(command, config=config, given=given))
            if distributed.rank() == 0:
                lines = read_metrics(Path(scratch, "metrics.jsonl"))
        finally:
            if distributed.rank() == 0:
                shutil.rmtree(scratch)

    for line in lines.values():
        metrics = {name: value for name, value in line.items() if not name.startswith("timing_s/")}
        print(json.dumps(metrics))


def _settings_of(target: str) -> tuple[list[str], dict[str, Any]]:
    """Return the arguments that go before the user's, and the settings that those cannot change."""
    path = Path(target).expanduser()
    if (path / checkpoints.MANIFEST).is_file():
        saved = [path]
    elif (path / "config.yaml").is_file():
        saved = checkpoints.in_folder(path)
    else:
        return ["--model.path", target], {"trainer.resume_mode": "disable"}

    arguments = [f"--config-path={path}", "--config-name=config"]
    arguments += ["trainer.validation_data_dir=null", *UNDO_LAYOUT]
    for role in ("actor", "ref", "critic"):
        arguments += [f"{role}.{override}" for override in UNDO_ROLE_LAYOUT]
    if saved:
        resume = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": str(saved[-1])}
        return arguments, resume
    if not (path / "hf").is_dir():
        raise ConfigError(f"The run {target} has no checkpoint and no hf/ yet. Name a model.")
    return arguments, {"trainer.resume_mode": "disable", **settings_for(path / "hf")}


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor too, since libraries and scorers' processes write to that."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
