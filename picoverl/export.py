"""A checkpoint to a Hugging Face folder, on one process: `python -m picoverl.export IN OUT`."""

from pathlib import Path
from typing import Any, Literal

import torch
import transformers
import tyro

from picoverl import distributed, files
from picoverl.checkpoints import Checkpoint
from picoverl.errors import ConfigError, exit_on_config_error
from picoverl.models import ModelSource

PREFIX = "actor/weight/model."


def export(
    checkpoint: Path, output: Path, /, dtype: Literal["float32", "bfloat16"] = "float32"
) -> None:
    """Write a checkpoint's policy as a folder for from_pretrained and vllm serve.

    Args:
        checkpoint: A global_step_N folder, saved on any number of ranks.
        output: The folder to make.
        dtype: The type of the weights.
    """
    saved = Checkpoint.open(checkpoint.expanduser())
    output = output.expanduser().absolute()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise ConfigError(f"{output} exists already. Name a new folder, or delete that one.")
    entries: dict[str, Any] = saved.reader().read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if key.startswith(PREFIX)
    }
    saved.load(state)
    weights = {
        key.removeprefix(PREFIX): x.to(distributed.dtype_of(dtype)) if x.is_floating_point() else x
        for key, x in state.items()
    }
    with files.new_folder(output) as folder:
        ModelSource.read("checkpoint", str(saved.path / "model")).save(folder, weights)
    print(f"Wrote {output}")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with exit_on_config_error():
        tyro.cli(export)
