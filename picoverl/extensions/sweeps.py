"""--multirun: check every run of a sweep, and then run them one after another in this process."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import train_ppo
from picoverl import distributed
from picoverl.errors import ConfigError, Problems, notice
from picoverl.run.folder import KEY, fresh_folder
from picoverl.settings import schema
from picoverl.settings.loader import Command

# Run number i gets the subfolder i of each of these.
FOLDER_KEYS = (KEY, "trainer.rollout_data_dir", "trainer.validation_data_dir")
# On a GPU a process can start vLLM only once, and a change in any of these would need a restart.
VLLM_KEYS = (
    "model.path",
    "model.override_config",
    "data.max_prompt_length",
    "data.max_response_length",
    "rollout.dtype",
    "rollout.max_num_seqs",
    "rollout.tensor_model_parallel_size",
    "rollout.enforce_eager",
    "rollout.gpu_memory_utilization",
    "rollout.engine_kwargs.vllm",
)


def run(commands: Sequence[Command]) -> None:
    swept = _swept_values(commands)
    names = _run_names(commands, swept)
    problems = Problems()
    problems.add(*_sharing_problems(commands, swept))
    problems.add(*_problems_of_runs(commands, names))
    problems.raise_if_any()

    parent = None
    all_have_folders = all(command.config.trainer.default_local_dir for command in commands)
    if not all_have_folders and not commands[0].check_only:
        trainer = commands[0].config.trainer
        distributed.start(trainer.nccl_timeout)
        parent = distributed.on_first_rank(lambda: fresh_folder(trainer))

    for index, command in enumerate(commands):
        notice(f"{names[index]} ({index + 1} of {len(names)})")
        train_ppo.main(_in_subfolders(command, index, parent))
        gc.collect()  # FSDP's reference cycles would keep the last run's models alive


def _swept_values(commands: Sequence[Command]) -> dict[str, list[Any]]:
    """Return each run's value for the settings that differ between the runs."""
    runs = [schema.values(command.config) for command in commands]
    swept = {}
    for key, first_value in runs[0].items():
        values = [settings[key] for settings in runs]
        if values.count(first_value) < len(values):
            swept[key] = values
    return swept


def _run_names(commands: Sequence[Command], swept: dict[str, list[Any]]) -> list[str]:
    """Name each run by the values that the user swept, without those that follow from them."""
    keys = [key for key in swept if key in commands[0].given]
    if not keys:  # a config group was swept
        keys = list(swept)
    names = []
    for index in range(len(commands)):
        settings = [f"{key}={swept[key][index]}" for key in keys]
        names.append(", ".join([f"Run {index}", *settings]))
    return names


def _sharing_problems(commands: Sequence[Command], swept: dict[str, list[Any]]) -> Iterator[str]:
    """Yield a message for each setting that cannot differ between runs that share processes."""
    may_use_vllm = any(command.config.rollout.name != "hf" for command in commands)
    if may_use_vllm and torch.cuda.is_available():
        for key in VLLM_KEYS:
            if key in swept:
                yield f"--multirun: on a GPU all runs share one vLLM, so {key} cannot be swept."
    if len({command.config.generating_ranks for command in commands}) > 1:
        yield "--multirun: all runs must have the same ranks that only generate."


def _problems_of_runs(commands: Sequence[Command], names: list[str]) -> Iterator[str]:
    """Yield each problem once. One that only some runs have names the first of those."""
    runs_with: dict[str, list[str]] = {}
    for index, command in enumerate(commands):
        try:
            setup = train_ppo.prepare_on_all_ranks(_in_subfolders(command, index))
            train_ppo.checkpoint_to_resume(setup)
        except ConfigError as error:
            for problem in error.args:
                runs_with.setdefault(problem, []).append(names[index])
    for problem, runs in runs_with.items():
        if len(runs) < len(names):
            yield f"{runs[0]}: {problem}"
        else:
            yield problem


def _in_subfolders(command: Command, index: int, default_folder: str | None = None) -> Command:
    values = schema.values(command.config)
    if not values[KEY]:
        values[KEY] = default_folder
    changes = {}
    for key in FOLDER_KEYS:
        if values[key]:
            changes[key] = str(Path(values[key], str(index)))
    return replace(command, config=schema.replaced(command.config, changes))
