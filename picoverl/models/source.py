"""A Hugging Face model: its config and tokenizer, its empty modules, and saving it."""

import copy
import functools
import itertools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoTokenizer,
)
from transformers.dynamic_module_utils import custom_object_save
from transformers.initialization import no_init_weights

from picoverl.errors import ConfigError, first_line
from picoverl.models import overrides, weight_files, wrappers
from picoverl.extensions.lora import Adapter
from picoverl.models.weight_files import Weights

WITH_TOWERS = "with_towers"  # an empty file in a checkpoint's model/, after a run on media
_UNREADABLE = (OSError, ValueError, SafetensorError, StrictDataclassError, pickle.UnpicklingError)


@contextmanager
def reading(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        fix = "Name a Hugging Face folder, or an id that this machine can download."
        if "trust_remote_code" in str(error):
            fix = "It needs Python code of its own. If you trust that, set trust_remote_code."
        raise ConfigError(f"{key}: cannot load {path}. {fix} ({first_line(error)})") from None


@dataclass(frozen=True)
class Media:
    """Of a run whose data has some. Its models then keep their towers."""

    counts: dict[str, int]  # the most of each kind in a prompt
    options: dict[str, Any]  # for the processor
    freezes_vision: bool = False


@dataclass(frozen=True)
class ModelSource:
    """All of a model but its weights, and the way to those."""

    key: str  # the setting that names it
    path: str
    config: transformers.PreTrainedConfig
    tokenizer: Any  # None for a folder without one, where that is allowed
    generation_config: transformers.GenerationConfig
    trust_remote_code: bool = False
    adapter: Adapter | None = None
    config_is_as_stored: bool = True  # whether `config` is that of its config.json
    media: Media | None = None

    @classmethod
    def read(
        cls,
        key: str,
        path: str,
        needs_tokenizer: bool = True,
        tokenizer_path: str | None = None,
        override_config: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> "ModelSource":
        path, section = str(Path(path).expanduser()), key.rpartition(".")[0]
        is_local = path.startswith(("/", ".")) or path.count("/") > 1 or Path(path).exists()
        if is_local and not (Path(path) / "config.json").is_file():
            raise ConfigError(
                f"{key}: there is no model at {path}. Name a folder that holds a config.json, "
                "or a Hugging Face model id."
            )
        with reading(key, path):
            config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        if override_config:
            config = overrides.applied(config, path, override_config, f"{section}.override_config")
        if wrappers.is_wrapper(config):
            with suppress(OSError):  # a checkpoint's copy of the config has no weights beside it
                wrappers.settle_tie(config, path)
        if quantization := getattr(config, "quantization_config", None):
            if quantization.get("quant_method") != "mxfp4":  # which is unpacked as it is read
                raise ConfigError(f"{key}: {path} is quantized. Name its full-precision original.")
            del config.quantization_config
        tokenizer = None
        words = str(Path(tokenizer_path).expanduser()) if tokenizer_path else path
        try:
            with reading(f"{section}.tokenizer_path" if tokenizer_path else key, words):
                tokenizer = _read_tokenizer(words, trust_remote_code)
        except ConfigError:
            if needs_tokenizer:
                raise
        if tokenizer and not tokenizer.chat_template and wrappers.is_wrapper(config):
            with reading(key, path):
                tokenizer.chat_template = wrappers.processors_template(path)
        try:
            generation_config = transformers.GenerationConfig.from_pretrained(path)
        except OSError:
            generation_config = transformers.GenerationConfig.from_model_config(config)
        source = cls(key, path, config, tokenizer, generation_config, trust_remote_code)
        return replace(source, config_is_as_stored=not (override_config or quantization))

    @property
    def text_config(self) -> transformers.PreTrainedConfig:
        return self.config.get_text_config()

    @property
    def is_wrapped(self) -> bool:
        return wrappers.is_wrapper(self.config)

    @property
    def stop_ids(self) -> list[int]:
        """Chat models often name their end-of-turn token in only one of these two places."""
        listed = self.generation_config.eos_token_id
        own = self.tokenizer and self.tokenizer.eos_token_id
        ids = [*(listed if isinstance(listed, list) else [listed]), own]
        return [each for each in dict.fromkeys(ids) if each is not None]

    @property
    def head_kind(self) -> str:
        architecture = "".join(self.config.architectures or [])
        kinds = ("SequenceClassification", "TokenClassification")
        return next((kind for kind in kinds if kind in architecture), "CausalLM")

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.head_kind}")

    def empty(self, auto_class: Any, dtype: torch.dtype = torch.float32) -> Any:
        """The model with its weights on the meta device, real buffers, and dropout off."""
        has_own_class = type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_whole = auto_class is AutoModelForCausalLM and bool(self.media or not has_own_class)
        model = self.whole(dtype) if is_whole else self._built(auto_class, dtype)
        if self.is_wrapped:
            wrappers.keep_towers(model) if self.media else wrappers.remove_towers(model)
        return model

    def whole(self, dtype: torch.dtype = torch.float32) -> Any:
        """The empty language model, in its wrapper if it has one."""
        auto_class = AutoModelForImageTextToText if self.is_wrapped else AutoModelForCausalLM
        auto_class = AutoModelForMultimodalLM if wrappers.is_for_audio(self.config) else auto_class
        return self._built(auto_class, dtype)

    def _built(self, auto_class: Any, dtype: torch.dtype) -> Any:
        def to_meta(_module: nn.Module, _name: str, new: nn.Parameter) -> Any:
            return new if new.is_meta else nn.Parameter(new.to("meta"), new.requires_grad)

        hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
        with hook, reading(self.key, self.path), no_init_weights():
            model = auto_class.from_config(
                copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        model.tie_weights()
        return model.eval()

    def weights(self, auto_class: Any) -> Weights:
        """The stored tensors, one at a time and in their stored type."""
        with reading(self.key, self.path):
            yield from weight_files.read(self.path, self.empty(auto_class))

    def empty_policy(self) -> Any:
        model = self.empty(AutoModelForCausalLM)
        if self.adapter:
            try:
                self.adapter.add_to(model)
            except ValueError as error:
                key = "model.lora_adapter_path" if self.adapter.path else "model.target_modules"
                raise ConfigError(f"{key}: {first_line(error)} Change it.") from None
        for tower in wrappers.towers_of(model) if self.media and self.media.freezes_vision else ():
            if tower.tower_name.startswith("vis"):
                tower.requires_grad_(False)
        return model

    def policy_weights(self, seed: int) -> Weights:
        """For `empty_policy`. The seed is for a new adapter."""
        weights = self.weights(AutoModelForCausalLM)
        if self.adapter:
            weights = self.adapter.with_first_values(self.empty_policy(), weights, seed)
        with reading("model.lora_adapter_path", str(self.adapter and self.adapter.path)):
            yield from weights

    def critic(self, generator: torch.Generator) -> tuple[Any, nn.Linear, Weights]:
        """An empty backbone and value head, and their weights under `model.` and `head.`.

        The head is the checkpoint's own if that is a classifier, else new.
        """
        if self.head_kind == "CausalLM":
            backbone = self.empty(AutoModel)
            width = backbone.get_input_embeddings().embedding_dim
            # Small, so that the first values lie near 0 and do not drown the first rewards.
            weight = torch.randn(1, width, generator=generator) / (width + 1)
            new = {"head.weight": weight, "head.bias": torch.zeros(1)}
            weights = itertools.chain(prefixed("model.", self.weights(AutoModel)), new.items())
            return backbone, nn.Linear(width, 1, device="meta"), weights
        model = self.empty(self.auto_class)
        heads = [child for child in model.children() if isinstance(child, nn.Linear)]
        if len(heads) != 1:
            raise ConfigError(f"{self.key}: {self.path} has no single linear head to keep.")

        def renamed(name: str) -> str:
            owner, _, rest = name.partition(".")
            return f"model.{rest}" if owner == model.base_model_prefix else f"head.{rest}"

        kept = ((renamed(name), tensor) for name, tensor in self.weights(self.auto_class))
        return model.base_model, heads[0], kept

    def meta_model(self, dtype: torch.dtype = torch.float32) -> Any:
        """The language model on the meta device, for an engine. That is sent its whole state."""
        model = self.empty(AutoModelForCausalLM, dtype)
        drop_weights(model)
        return model.requires_grad_(False)

    @property
    def cache_elements_per_token(self) -> int:
        """Keys and values, over all layers."""
        config = self.text_config
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return int(2 * config.num_hidden_layers * kv_heads * head_size)

    def min_cache_elements(self, tokens: int) -> int:
        """For one sequence, in an engine that drops what has left a layer's window."""
        config = self.text_config
        kinds = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
        window = min(tokens, getattr(config, "sliding_window", None) or tokens)
        kept = sum({"linear_attention": 0, "full_attention": tokens}.get(x, window) for x in kinds)
        latent = getattr(config, "kv_lora_rank", None)
        return int(kept * (latent or self.cache_elements_per_token // config.num_hidden_layers))

    @functools.cached_property
    def parameter_count(self) -> int:
        return int(self.empty(self.auto_class).num_parameters())

    def save(
        self,
        folder: Path,
        weights: Weights | None = None,
        dtype: torch.dtype = torch.float32,
        adapter: dict[str, Tensor] | None = None,
    ) -> None:
        """Write a Hugging Face folder, with or without weights."""
        model = self.whole(dtype)
        model.config.architectures, model.config.dtype = [type(model).__name__], dtype
        if not type(model).__module__.startswith("transformers."):
            folder.mkdir(parents=True, exist_ok=True)
            custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)
        if weights is not None:
            weight_files.write(folder, self._for_files(weights))
        if self.is_wrapped:
            wrappers.copy_processor(self.path, folder)
        if self.media and weights is None:
            (folder / WITH_TOWERS).touch()
        if self.adapter:
            self.adapter.save(folder / "adapter", self.path, adapter)
        self.tokenizer.save_pretrained(folder)
        generation_config = copy.deepcopy(self.generation_config)
        if len(self.stop_ids) > 1 or generation_config.eos_token_id is None:
            generation_config.eos_token_id = self.stop_ids or None
        generation_config._from_model_config = False  # else it is rebuilt from config.json
        generation_config.to_json_file(folder / "generation_config.json")

    def processor_files(self) -> list[bytes]:
        with reading(self.key, self.path):
            found = (weight_files.find(self.path, name) for name in wrappers.PROCESSOR_FILES)
            return [file.read_bytes() for file in found if file]

    def original(self) -> "ModelSource | None":
        """The model as it is stored, if that is still there and of this architecture."""
        try:
            stored = self.read(self.key, self.path, False, trust_remote_code=self.trust_remote_code)
            weight_files.stored_at(self.path)
        except (ConfigError, *_UNREADABLE):
            return None
        is_alike = stored.config.model_type == self.config.model_type
        stored = replace(stored, media=self.media)
        return stored if is_alike and stored.head_kind == "CausalLM" else None

    def _for_files(self, weights: Weights) -> Weights:
        """With the original's tensors that are not trained, such as a vision tower or mtp.*."""
        if (original := self.original()) is None:
            model = self.whole()
            return weight_files.as_stored(_once(weights, model), model)
        model, before = self.empty(AutoModelForCausalLM), original.empty(AutoModelForCausalLM)
        stored = weight_files.stored_at(self.path)
        return weight_files.in_place_of(stored, before, _once(weights, model), model)


def prefixed(prefix: str, weights: Weights) -> Weights:
    return ((prefix + name, tensor) for name, tensor in weights)


def _once(weights: Weights, model: Any) -> Weights:
    """Each tensor of the model, and a tied one under its first name alone."""
    missing = dict(model.named_parameters()).keys() | set()
    repeats = dict(model.named_parameters(remove_duplicate=False)).keys() - missing
    for name, tensor in weights:
        missing.discard(name)
        if name not in repeats:
            yield name, tensor
    if missing:
        raise RuntimeError(f"The weights to export lack {sorted(missing)}.")


def drop_weights(model: nn.Module) -> None:
    empty = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    model.load_state_dict(empty, assign=True)


def _read_tokenizer(path: str, trust_remote_code: bool) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    # Given no files, transformers can make up a tokenizer of special tokens alone.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError("It has no tokenizer files.")
    return tokenizer
