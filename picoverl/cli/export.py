"""A checkpoint to a Hugging Face folder, on one process: `picoverl export IN OUT`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import transformers
from huggingface_hub import try_to_load_from_cache

from picoverl import distributed, files
from picoverl.errors import ConfigError, notice
from picoverl.extensions import lora
from picoverl.models.source import WITH_TOWERS, Media, ModelSource
from picoverl.models.weight_files import Weights
from picoverl.run.checkpoints import Checkpoint

PREFIX = "actor/weight/model."


def export(
    checkpoint: Path,
    output: Path,
    /,
    dtype: Literal["float32", "bfloat16"] = "float32",
    base: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write a checkpoint's policy as a folder for from_pretrained and vllm serve.

    Args:
        checkpoint: A global_step_N folder, saved on any number of ranks.
        output: The folder to make.
        dtype: The type of the weights.
        base: For what is not trained, as under LoRA or in a vision tower: where the model is,
            if no longer at the run's model.path.
        trust_remote_code: Run the model's own Python code.
    """
    transformers.logging.disable_progress_bar()
    saved = Checkpoint.open(checkpoint.expanduser())
    output = output.expanduser().absolute()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise ConfigError(f"{output} exists already. Name a new folder, or delete that one.")
    folder = saved.path / "model"
    source = ModelSource.read("checkpoint", str(folder), trust_remote_code=trust_remote_code)
    if (folder / WITH_TOWERS).exists():
        source = replace(source, media=Media({}, {}))
    weights, adapter = saved.tensors(PREFIX), {}
    path = str(Path(base or saved.settings["model.path"]).expanduser())
    if (folder / "adapter").is_dir():  # then the checkpoint holds little but the adapter
        loaded = lora.Adapter.read(str(folder / "adapter"))
        source = replace(source, key="--base", path=path, adapter=loaded)
        weights, adapter = source.weights(source.auto_class), lora.split(dict(weights))[1]
    else:
        source = _with_original(source, replace(source, key="--base", path=path), saved)
        weights = _with_frozen(weights, replace(source, key="--base", path=path))
    weights = lora.merged(source.empty_policy(), weights, adapter, distributed.dtype_of(dtype))
    with files.new_folder(output) as draft:
        source.save(draft, weights, distributed.dtype_of(dtype), adapter)
    print(f"Wrote {output}")


def _with_original(source: ModelSource, base: ModelSource, saved: Checkpoint) -> ModelSource:
    """`base`, if its files are at hand. They hold the tensors that no run trains."""
    is_here = Path(base.path).is_dir() or _is_downloaded(base.path)
    if (is_here or source.is_wrapped) and base.original():
        return base
    own = saved.reader().read_metadata().state_dict_metadata
    if source.is_wrapped and any(
        PREFIX + x not in own for x, _ in source.whole().named_parameters()
    ):
        raise ConfigError(
            f"--base: the vision tower is in no checkpoint, and {base.path} no longer holds the "
            "model. Name the folder that does."
        )
    if not is_here:
        notice(
            f"note: without {base.path}, any tensors that only it has, such as mtp.*, are left out."
        )
    return source


def _is_downloaded(name: str) -> bool:
    with suppress(ValueError):  # it is no id of the hub's
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    return False


def _with_frozen(trained: Weights, base: ModelSource) -> Weights:
    """A checkpoint leaves out the weights that a fork has frozen."""
    missing = set(dict(base.empty_policy().named_parameters()))
    for name, tensor in trained:
        missing.discard(name)
        yield name, tensor
    if missing:
        yield from (each for each in base.weights(base.auto_class) if each[0] in missing)
