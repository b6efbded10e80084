"""--multirun: all the runs are checked, and then they take their turns in these processes."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from picoverl import distributed
from picoverl.errors import ConfigError, Problems, notice
from picoverl.run.folder import KEY, fresh_folder
from picoverl.extensions.sft import settings
from picoverl.settings import schema
from picoverl.settings.loader import Command
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

C = TypeVar("C", bound=Config)
FOLDERS = (KEY, "trainer.rollout_data_dir", "trainer.validation_data_dir")
# On a GPU a process can start vLLM only once, and these would need another.
OF_THE_ENGINE = """model.path model.override_config data.max_prompt_length data.max_response_length
    rollout.dtype rollout.max_num_seqs rollout.tensor_model_parallel_size rollout.enforce_eager
    rollout.gpu_memory_utilization rollout.engine_kwargs.vllm"""


def run(
    commands: tuple[Command[C], ...],
    check: Callable[[Command[C]], object],
    main: Callable[[Command[C]], object],
) -> None:
    values = [schema.values(each.config) for each in commands]
    swept = [key for key in values[0] if any(each[key] != values[0][key] for each in values)]
    shown = [key for key in swept if key in commands[0].given] or swept
    names = [
        f"Run {index}" + "".join(f", {key}={each[key]}" for key in shown)
        for index, each in enumerate(values)
    ]
    problems = Problems()
    has_vllm = torch.cuda.is_available() and any(each["rollout.name"] != "hf" for each in values)
    for key in set(swept) & set(OF_THE_ENGINE.split()) if has_vllm else ():
        problems.add(f"--multirun: on a GPU all runs share one vLLM, so {key} cannot be swept.")
    if len({modes.generating_ranks(each.config) for each in commands}) > 1:
        problems.add("--multirun: all runs must have the same ranks that only generate.")
    found: dict[str, list[str]] = {}
    for index, command in enumerate(commands):
        try:
            check(_in_subfolders(command, index))
        except ConfigError as error:
            for problem in error.args:
                found.setdefault(problem, []).append(names[index])
    problems.add(*(f"{runs[0]}: {x}" if len(runs) < len(names) else x for x, runs in found.items()))
    problems.raise_if_any()

    parent, trainer = None, commands[0].config.trainer
    if not (commands[0].check_only or all(each[KEY] for each in values)):
        distributed.start(trainer.nccl_timeout)
        parent = distributed.on_first_rank(lambda: fresh_folder(trainer))
    for index, command in enumerate(commands):
        notice(f"{names[index]} ({index + 1} of {len(names)})")
        main(_in_subfolders(command, index, parent))
        gc.collect()  # FSDP's cycles would keep the last run's models


def _in_subfolders(command: Command[C], index: int, parent: str | None = None) -> Command[C]:
    values = schema.values(command.config)
    values[KEY] = values[KEY] or parent
    changes = {key: str(Path(values[key], str(index))) for key in FOLDERS if values[key]}
    return replace(command, config=schema.replaced(command.config, changes))
