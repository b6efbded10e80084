"""Multimodal models, which wrap a language model together with towers for images or audio.

A run on text removes the towers, and holds the language model alone.
"""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    PreTrainedConfig,
)

from picoverl.models import weight_files

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
# On text, the three axes of these models' position encoding are equal, so each is a plain model.
_SAME_ON_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
# Modules beside the language model that a wrapper runs even on text.
_NEEDED_FOR_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}


def is_for_audio(config: PreTrainedConfig) -> bool:
    return bool(config.model_type == "qwen2_audio")


def is_wrapper(config: PreTrainedConfig) -> bool:
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or is_for_audio(config)
    has_text_config = config.get_text_config() is not config
    return is_multimodal and has_text_config and not config.is_encoder_decoder


def has_text_only_class(config: PreTrainedConfig) -> bool:
    """Return whether AutoModelForCausalLM can read this model's files."""
    # Emu3 has such a class, but transformers has no rules for the names of its stored tensors.
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "emu3"


def resolve_tied_head(config: PreTrainedConfig, path: str) -> None:
    """Let the files decide whether the head is tied, if the wrapper and its text config differ."""
    text_config = config.get_text_config()
    outer = getattr(config, "tie_word_embeddings", None)
    inner = getattr(text_config, "tie_word_embeddings", None)
    if outer is None or inner is None or outer == inner:
        return
    is_tied = not any("lm_head" in name for name in weight_files.stored_names(path))
    config.tie_word_embeddings = is_tied
    text_config.tie_word_embeddings = is_tied


def tower_names(model: Any) -> list[str]:
    """Return the names of everything beside the language model in the wrapper's backbone."""
    backbone, decoder = model.base_model, model.get_decoder()
    if decoder not in backbone.children():
        return []
    needed = _NEEDED_FOR_TEXT.get(model.config.model_type, ())
    parts = [*backbone.named_children(), *backbone.named_parameters(recurse=False)]
    return [name for name, part in parts if part is not decoder and name not in needed]


def remove_towers(model: Any) -> None:
    for name in tower_names(model):
        setattr(model.base_model, name, None)


def mark_towers(model: Any) -> None:
    """Give each tower a `tower_name`, by which `towers_of` finds it."""
    for name in tower_names(model):
        getattr(model.base_model, name).tower_name = name


def towers_of(model: Any) -> list[Any]:
    """Return the towers and their projectors. A run on text has none."""
    return [module for module in model.modules() if hasattr(module, "tower_name")]


def decoder_prefix(model: Any) -> str:
    """Return the prefix of the names of the language model's tensors, other than its head."""
    decoder = model.get_decoder()
    for name, module in model.named_modules():
        if module is decoder and name:
            return f"{name}."
    return ""


def language_config(model: Any) -> PreTrainedConfig | None:
    """Return a config for the language model alone, if transformers has a class for that."""
    config = copy.deepcopy(model.config.get_text_config())
    # The wrapper's config decides the tie, so it is read off the model.
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    config.tie_word_embeddings = head.weight is embeddings.weight
    if config.model_type in _SAME_ON_TEXT:
        fields = config.to_dict()
        model_type = _SAME_ON_TEXT[fields.pop("model_type")]
        rope = {}
        for name, value in fields["rope_parameters"].items():
            if "mrope" not in name and name != "type":
                rope[name] = value
        fields["rope_parameters"] = rope
        config = AutoConfig.for_model(model_type, **fields)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    return config


def processor_files(path: str) -> dict[str, Path]:
    """Return the processor's files that the model has, by name."""
    files = {}
    for name in PROCESSOR_FILES:
        file = weight_files.find(path, name)
        if file:
            files[name] = file
    return files


def processor_chat_template(path: str) -> str | None:
    """Return the processor's chat template. Some models have none in their tokenizer."""
    file = weight_files.find(path, "chat_template.json")
    if file is None:
        return None
    return json.loads(file.read_text()).get("chat_template")
