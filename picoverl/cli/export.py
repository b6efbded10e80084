"""`picoverl export CHECKPOINT OUTPUT`: turn a checkpoint into a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from picoverl import distributed, files
from picoverl.errors import ConfigError, notice
from picoverl.models.source import WITH_TOWERS, Media, ModelSource
from picoverl.models.weight_files import Weights
from picoverl.run.checkpoints import Checkpoint

PREFIX = "actor/weight/model."  # of the policy's tensors in a checkpoint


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
        base: Where the original model is, if it is no longer at the run's model.path. It supplies
            the weights that were not trained, such as those under LoRA or in a vision tower.
        trust_remote_code: Run the model's own Python code.
    """
    transformers.logging.disable_progress_bar()
    saved = Checkpoint.open(checkpoint.expanduser())
    output = output.expanduser().absolute()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise ConfigError(f"{output} exists already. Name a new folder, or delete that one.")

    folder = saved.path / "model"  # the config and the tokenizer, with no weights
    source = ModelSource.read("checkpoint", str(folder), trust_remote_code=trust_remote_code)
    if (folder / WITH_TOWERS).exists():
        source = replace(source, media=Media({}, {}))
    base_path = Path(base or saved.settings["model.path"]).expanduser()
    base_model = replace(source, key="--base", path=str(base_path))
    torch_dtype = distributed.dtype_of(dtype)

    weights = saved.tensors(PREFIX)
    adapter: dict[str, Tensor] = {}
    if (folder / "adapter").is_dir():  # the checkpoint holds little but the adapter
        from picoverl.extensions import lora

        source = replace(base_model, adapter=lora.Adapter.read(str(folder / "adapter")))
        _, adapter = lora.split(dict(weights))
        base_weights = source.weights(source.auto_class)
        weights = lora.merged(source.empty_policy(), base_weights, adapter, torch_dtype)
    else:
        source = _source_to_save(source, base_model, saved)
        weights = _cast(_with_frozen_weights(weights, base_model), torch_dtype)

    with files.new_folder(output) as draft:
        source.save(draft, weights, torch_dtype, adapter)
    print(f"Wrote {output}")


def _source_to_save(source: ModelSource, base: ModelSource, saved: Checkpoint) -> ModelSource:
    """Prefer the base model, because only its files hold the tensors that no run loads."""
    is_local = Path(base.path).is_dir() or _is_downloaded(base.path)
    if (is_local or source.is_wrapped) and base.original():
        return base

    if source.is_wrapped:
        stored = saved.reader().read_metadata().state_dict_metadata
        if any(
            PREFIX + name not in stored for name, _ in source.empty_with_towers().named_parameters()
        ):
            raise ConfigError(
                f"--base: the vision tower is in no checkpoint, and {base.path} no longer holds "
                "the model. Name the folder that does."
            )
    if not is_local:
        notice(
            f"note: without {base.path}, any tensors that only it has, such as mtp.*, are left out."
        )
    return source


def _is_downloaded(model_id: str) -> bool:
    try:
        return isinstance(try_to_load_from_cache(model_id, "config.json"), str)
    except ValueError:  # it is not a valid id
        return False


def _with_frozen_weights(trained: Weights, base: ModelSource) -> Weights:
    """Add the weights that were frozen, which a checkpoint leaves out."""
    missing = set(dict(base.empty_policy().named_parameters()))
    for name, tensor in trained:
        missing.discard(name)
        yield name, tensor
    if not missing:
        return
    for name, tensor in base.weights(base.auto_class):
        if name in missing:
            yield name, tensor


def _cast(weights: Weights, dtype: torch.dtype) -> Weights:
    for name, tensor in weights:
        if tensor.is_floating_point():
            tensor = tensor.to(dtype)
        yield name, tensor
