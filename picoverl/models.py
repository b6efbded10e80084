"""Hugging Face folders: reading configs, tokenizers and weights, and writing the final model."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.initialization import no_init_weights

from picoverl.errors import ConfigError, first_line


@contextmanager
def _reading(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
        raise ConfigError(
            f"{key}: cannot load {path}. Name a Hugging Face model folder, or a model id that "
            f"this machine can download. ({first_line(error)})"
        ) from None


@dataclass(frozen=True)
class ModelSource:
    """All of a model but its weights."""

    key: str  # the setting that names it
    path: str
    config: Any
    tokenizer: Any  # None for a folder without one, where that is allowed
    generation_config: Any

    @classmethod
    def read(cls, key: str, path: str, needs_tokenizer: bool = True) -> "ModelSource":
        path = str(Path(path).expanduser())
        is_local = path.startswith(("/", ".")) or path.count("/") > 1 or Path(path).exists()
        if is_local and not (Path(path) / "config.json").is_file():
            raise ConfigError(
                f"{key}: there is no model at {path}. Name a folder that holds a config.json, "
                "or a Hugging Face model id."
            )
        with _reading(key, path):
            config = AutoConfig.from_pretrained(path, trust_remote_code=False)
            try:
                tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
                # Given no files, transformers can make up a tokenizer of special tokens alone.
                if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
                    raise ValueError("It has no tokenizer files.")
            except (OSError, ValueError):
                if needs_tokenizer:
                    raise
                tokenizer = None
        try:
            generation_config = transformers.GenerationConfig.from_pretrained(path)
        except OSError:
            generation_config = transformers.GenerationConfig.from_model_config(config)
        return cls(key, path, config, tokenizer, generation_config)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def stop_ids(self) -> list[int]:
        """Chat models often name their end-of-turn token in only one of these two places."""
        listed = self.generation_config.eos_token_id
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return [each for each in dict.fromkeys(ids) if each is not None]

    @property
    def head_kind(self) -> str:
        architecture = "".join(self.config.architectures or [])
        kinds = ("SequenceClassification", "TokenClassification")
        return next((kind for kind in kinds if kind in architecture), "CausalLM")

    def load(self, auto_class: Any, **options: Any) -> Any:
        """The model on the CPU in float32, whatever type it was saved in, with dropout off."""
        with _reading(self.key, self.path):
            model, report = auto_class.from_pretrained(
                self.path,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
            if missing := sorted(report["missing_keys"]):  # these would be random numbers
                raise ValueError(f"Its weights lack {', '.join(missing[:3])}.")
        return model.eval()

    def load_critic(self, generator: torch.Generator) -> tuple[Any, nn.Linear]:
        """A backbone and a value head: the checkpoint's own if it is a classifier, else new."""
        if self.head_kind != "CausalLM":
            model = self.load(getattr(transformers, f"AutoModelFor{self.head_kind}"))
            heads = [child for child in model.children() if isinstance(child, nn.Linear)]
            if len(heads) != 1:
                raise ConfigError(f"{self.key}: {self.path} has no single linear head to keep.")
            return model.base_model, heads[0]
        backbone = self.load(AutoModel)
        width = backbone.get_input_embeddings().embedding_dim
        head = nn.Linear(width, 1)
        # Small, so that the first values lie near 0 and do not drown the first rewards.
        nn.init.normal_(head.weight, std=1 / (width + 1), generator=generator)
        nn.init.zeros_(head.bias)
        return backbone, head

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """The language model with real buffers, and weights that take no memory."""
        with _reading(self.key, self.path), no_init_weights():
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype)
        drop_weights(model)
        return model.eval().requires_grad_(False)

    @property
    def cache_numbers_per_token(self) -> int:
        """Keys and values, over all layers."""
        config = self.text_config
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return int(2 * config.num_hidden_layers * kv_heads * head_size)

    @functools.cached_property
    def parameter_count(self) -> int:
        with _reading(self.key, self.path), torch.device("meta"):
            auto_class = getattr(transformers, f"AutoModelFor{self.head_kind}")
            return int(auto_class.from_config(copy.deepcopy(self.config)).num_parameters())

    def save(self, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        """Write a Hugging Face folder, with or without weights."""
        if weights is None:
            self.config.save_pretrained(folder)
        else:
            model = self.skeleton(next(iter(weights.values())).dtype)
            model.load_state_dict(weights, assign=True, strict=False)  # a tied head may be absent
            model.tie_weights()
            if missing := [name for name, each in model.state_dict().items() if each.is_meta]:
                raise RuntimeError(f"The weights to export lack {missing}.")
            model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        generation_config = copy.deepcopy(self.generation_config)
        if len(self.stop_ids) > 1 or generation_config.eos_token_id is None:
            generation_config.eos_token_id = self.stop_ids or None
        generation_config._from_model_config = False  # else it is rebuilt from config.json
        generation_config.to_json_file(folder / "generation_config.json")


def drop_weights(model: nn.Module) -> None:
    empty = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    model.load_state_dict(empty, assign=True)


def read_critic(key: str, path: str, policy: ModelSource) -> ModelSource:
    """The critic reads the policy's token ids, so they must mean the same to it."""
    critic = ModelSource.read(key, path, needs_tokenizer=False)
    size, policy_size = critic.text_config.vocab_size, policy.text_config.vocab_size
    if critic.tokenizer is None:
        is_same = size == policy_size
    else:  # a classifier may have added a padding token
        vocabulary = critic.tokenizer.get_vocab().items()
        is_same = policy.tokenizer.get_vocab().items() <= vocabulary and size >= policy_size
    if not is_same:
        raise ConfigError(
            f"{critic.key}: {critic.path} has another vocabulary than {policy.path}. "
            "Choose a critic with the policy's tokenizer, and no smaller an embedding table."
        )
    if critic.head_kind != "CausalLM" and critic.config.num_labels != 1:
        raise ConfigError(
            f"{critic.key}: {critic.path} has {critic.config.num_labels} labels, and a value "
            "head has one. Choose a one-label classifier or a language model."
        )
    return critic
