"""LoRA, through peft's layers: adding an adapter, switching it off, merging it and saving it."""

import copy
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from picoverl import distributed
from picoverl.errors import ConfigError
from picoverl.models import weight_files
from picoverl.models.weight_files import Weights

if TYPE_CHECKING:
    from peft import LoraConfig

TRAINED = "default"
START = "start"  # a frozen copy of an adapter that was loaded, for the reference
FILE = "adapter_model.safetensors"
FILE_PREFIX = "base_model.model."


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ConfigError("model.lora_rank: LoRA needs peft. Run `pip install peft`.") from None
    return peft


def _for_peft(names: tuple[str, ...]) -> str | list[str] | None:
    """It reads a list as names, and text as a pattern."""
    is_text = len(names) == 1 and not names[0].replace(".", "_").isidentifier()
    return names[0] if is_text else list(names) or None


def unmatched(names: tuple[str, ...], modules: list[str]) -> list[str]:
    """Those of the names that peft finds in none of these modules' names."""
    if isinstance(pattern := _for_peft(names), str):
        is_found = pattern == "all-linear" or any(re.fullmatch(pattern, x) for x in modules)
        return [] if is_found else [pattern]
    return [name for name in names if not any(f".{x}".endswith(f".{name}") for x in modules)]


@dataclass(frozen=True)
class Adapter:
    config: "LoraConfig"
    path: str | None = None  # of the weights to start from

    @classmethod
    def new(cls, rank: int, alpha: float, targets: Any, excluded: Any) -> "Adapter":
        options = {"target_modules": _for_peft(targets), "exclude_modules": _for_peft(excluded)}
        return cls(_peft().LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, **options))

    @classmethod
    def read(cls, path: str) -> "Adapter":
        config = _peft().PeftConfig.from_pretrained(path)
        is_lora = isinstance(config, _peft().LoraConfig)
        # The other ways to start an adapter change the model's own weights too.
        if not is_lora or config.init_lora_weights not in (True, False, "gaussian"):
            raise ValueError("It is no plain LoRA adapter.")
        config.inference_mode = False
        return cls(config, path)

    def add_to(self, model: Any) -> None:
        """Wrap the targets of an empty model, and freeze all but the trained adapter."""
        head = model.get_output_embeddings()
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            for name in [TRAINED, START] if self.path else [TRAINED]:
                _peft().inject_adapter_in_model(copy.deepcopy(self.config), model, name)
        _activate(model, [TRAINED])
        model.eval()
        is_plain = all(
            type(layer) is _peft().tuners.lora.Linear and not layer.lora_variant
            for layer in adapted_layers(model).values()
        )
        extras = ("modules_to_save", "lora_bias", "layer_replication", "trainable_token_indices")
        has_extras = self.config.bias != "none" or any(getattr(self.config, x, 0) for x in extras)
        if not is_plain or has_extras or model.get_output_embeddings() is not head:
            raise ValueError(
                "Only plain LoRA, on linear layers inside the blocks, can be merged; routed "
                "experts are none."
            )

    def with_first_values(self, model: Any, base: Weights, seed: int) -> Weights:
        """Everything that a model holds after `add_to`, given the weights that it had before."""
        layers = adapted_layers(model)
        yield from self._loaded(model) if self.path else _fresh(layers, seed)
        for name, tensor in base:
            module, _, kind = name.rpartition(".")
            yield f"{module}.base_layer.{kind}" if module in layers else name, tensor

    def _loaded(self, model: Any) -> Weights:
        files = weight_files.readers(str(self.path), (FILE, "adapter_model.bin"))
        stored = {_unwrapped(key): read for key, read in files.items()}
        wanted = split(model.state_dict())[1]
        keys = {_unwrapped(_file_key(name)) for name in wanted}
        # One that was trained on text may have layers in a vision tower that never left zero.
        spare = {key.replace("lora_A", "lora_B") for key in stored.keys() - keys}
        used = {key for key in spare if key not in stored or stored[key]().any()}
        if misfits := used | (keys - stored.keys()):
            raise ValueError(f"It does not fit the model, at {min(misfits)}.")
        for name, empty in wanted.items():
            tensor = stored[_unwrapped(_file_key(name))]()
            if tensor.shape != empty.shape:
                raise ValueError(f"It does not fit the model, at {_file_key(name)}.")
            yield name, tensor
            yield name.replace(f".{TRAINED}.", f".{START}."), tensor

    def save(self, folder: Path, base_path: str, weights: dict[str, Tensor] | None) -> None:
        """A folder for `PeftModel.from_pretrained`, with or without its weights."""
        config = copy.deepcopy(self.config)
        config.base_model_name_or_path, config.inference_mode = base_path, True
        config.save_pretrained(str(folder))
        if weights:
            save_file({_file_key(name): x.cpu() for name, x in weights.items()}, folder / FILE)


def linear_names(model: Any) -> tuple[str, ...]:
    """The last part of the name of each linear layer but the output head.

    In a model with experts it is the last two parts, or peft would take the experts' up_proj too.
    """
    parts = 2 if any(".experts" in name for name, _ in model.named_modules()) else 1
    names = {
        ".".join(name.split(".")[-parts:])
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }
    return tuple(sorted(names))


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _file_key(name: str) -> str:
    return FILE_PREFIX + name.replace(f".{TRAINED}.", ".")


def _unwrapped(key: str) -> str:
    """The same for an adapter of a language model, and for one of a wrapper around it."""
    return key.replace(".language_model.model.", ".model.").replace(".language_model.", ".")


def _fresh(layers: dict[str, Any], seed: int) -> Weights:
    """peft's own start, A uniform and B zero, but the same on any number of ranks."""
    for name, layer in layers.items():
        a, b = (torch.zeros(each[TRAINED].weight.shape) for each in (layer.lora_A, layer.lora_B))
        bound = 1 / math.sqrt(a.shape[1])
        a.uniform_(-bound, bound, generator=distributed.generator(seed, "lora", name))
        yield f"{name}.lora_A.{TRAINED}.weight", a
        yield f"{name}.lora_B.{TRAINED}.weight", b


def _is_trained(name: str) -> bool:
    return ".lora_" in name and f".{TRAINED}." in name


def _activate(model: nn.Module, names: list[str]) -> None:
    for layer in adapted_layers(model).values():
        layer.set_adapter(names)
    # peft freezes an adapter that is off, but FSDP must always see the same trainable set.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(_is_trained(name))


@contextmanager
def initial_adapter(model: nn.Module) -> Iterator[None]:
    """The model without what training has added: with no adapter, or with the one loaded."""
    _activate(model, [START])
    try:
        yield
    finally:
        _activate(model, [TRAINED])


def split(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The model's own tensors under their own names, and those of the trained adapter."""
    base = {
        name.replace(".base_layer.", "."): x for name, x in state.items() if ".lora_" not in name
    }
    return base, {name: x for name, x in state.items() if _is_trained(name)}


def merged(model: Any, base: Weights, adapter: dict[str, Tensor], dtype: torch.dtype) -> Weights:
    """W + (alpha / r) B A, in new tensors: the trainer's W is never touched."""
    layers = adapted_layers(model)
    for name, tensor in base:
        module, _, kind = name.rpartition(".")
        if module in layers and kind == "weight":
            a, b = (adapter[f"{module}.lora_{each}.{TRAINED}.weight"] for each in "AB")
            change = layers[module].scaling[TRAINED] * (b @ a)
            tensor = tensor.float() + (change.T if layers[module].fan_in_fan_out else change)
        yield name, tensor.to(dtype) if tensor.is_floating_point() else tensor
