"""A language model in a wrapper for media. A run on text holds the language model alone."""

import copy
import json
import shutil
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
# On text, all three axes of their position encoding are equal, which makes them these models.
_SAME_ON_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
_NEEDED_FOR_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}


def is_for_audio(config: PreTrainedConfig) -> bool:
    return bool(config.model_type == "qwen2_audio")


def is_wrapper(config: PreTrainedConfig) -> bool:
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or is_for_audio(config)
    return is_known and config.get_text_config() is not config and not config.is_encoder_decoder


def settle_tie(config: PreTrainedConfig, path: str) -> None:
    """Where the two configs disagree on a tied head, the files decide."""
    both = (config, config.get_text_config())
    if len({getattr(each, "tie_word_embeddings", None) for each in both} - {None}) < 2:
        return
    index = weight_files.find(path, "model.safetensors.index.json")  # which spares a download
    names = json.loads(index.read_text())["weight_map"] if index else weight_files.stored_at(path)
    for each in both:
        each.tie_word_embeddings = not any("lm_head" in name for name in names)


def decoder_prefix(model: Any) -> str:
    """What the names of the language model's tensors start with, but for the head's."""
    decoder = model.get_decoder()
    name = next(name for name, module in model.named_modules() if module is decoder)
    return f"{name}." if name else ""


def _tower_names(model: Any) -> list[str]:
    """All that stands beside the language model in the wrapper's backbone."""
    backbone, decoder = model.base_model, model.get_decoder()
    if decoder not in backbone.children():
        return []
    needed = _NEEDED_FOR_TEXT.get(model.config.model_type, ())
    parts = [*backbone.named_children(), *backbone.named_parameters(recurse=False)]
    return [name for name, part in parts if part is not decoder and name not in needed]


def remove_towers(model: Any) -> None:
    for name in _tower_names(model):
        setattr(model.base_model, name, None)


def keep_towers(model: Any) -> None:
    for name in _tower_names(model):
        getattr(model.base_model, name).tower_name = name


def towers_of(model: Any) -> list[Any]:
    """With their projectors. There are none in a run on text."""
    return [each for each in model.modules() if hasattr(each, "tower_name")]


def language_config(model: Any) -> PreTrainedConfig | None:
    """Of a model that is the wrapper's language model and no more, if transformers has one."""
    text = copy.deepcopy(model.config.get_text_config())
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    text.tie_word_embeddings = head.weight is embeddings.weight  # the wrapper's config decides
    if kind := _SAME_ON_TEXT.get(text.model_type):
        fields = {name: x for name, x in text.to_dict().items() if name != "model_type"}
        rope = fields["rope_parameters"]
        fields["rope_parameters"] = {k: rope[k] for k in rope if "mrope" not in k and k != "type"}
        text = AutoConfig.for_model(kind, **fields)
    return text if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING else None


def copy_processor(path: str, folder: Path) -> None:
    for name in PROCESSOR_FILES:
        if file := weight_files.find(path, name):
            shutil.copyfile(file, folder / name)


def processors_template(path: str) -> str | None:
    """Some models have a chat template only for their processor."""
    file = weight_files.find(path, "chat_template.json")
    return json.loads(file.read_text()).get("chat_template") if file else None
