"""Finds what a model's files hold or declare that the model built from its config would not use.

transformers only warns of such a tensor. Here it is refused, unless it is known to have no effect
in the model's role.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from picoverl.models import sizes, weight_files

# Quantization

_QUANTIZATION_FIELDS = (
    "quantization_config",
    "compression_config",
    "quantize_config",
    "quantization",
    "quantization_bit",
)
_QUANTIZATION_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
_FULL_PRECISION = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def drop_mxfp4(config: Any) -> bool:
    """Remove MXFP4 from the config, as it is unpacked on reading. Return whether it was there."""
    found = False
    for owner in (config, config.get_text_config()):
        declared = getattr(owner, "quantization_config", None)
        if isinstance(declared, dict) and declared.get("quant_method") == "mxfp4":
            del owner.quantization_config
            found = True
    return found


def declared_quantization(config: Any, path: str) -> str | None:
    """Return the field, at any depth of the config, or the file that declares a quantization."""
    places = list(_quantization_fields(config.to_dict()))
    places += [name for name in _QUANTIZATION_FILES if weight_files.has_local_file(path, name)]
    return places[0] if places else None


def _quantization_fields(fields: dict[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if name in _QUANTIZATION_FIELDS and value:
            yield name
        elif isinstance(value, dict):
            for inner in _quantization_fields(value):
                yield f"{name}.{inner}"


def quantized_keys(stored: dict[str, Tensor], model: Any) -> list[str]:
    """Return the keys that hold integers or 8-bit floats where the model has real numbers."""
    rules = weight_files.NameRules(model)
    keys = []
    for key, tensor in stored.items():
        if tensor.dtype in _FULL_PRECISION:
            continue
        name, _ = rules.in_model(key)
        if name and rules.state[name].is_floating_point():
            keys.append(key)
    return keys


# Tensors that no module takes

_NEVER_USED = (
    # Heads that draft further tokens.
    r"(^|\.)(mtp\w*|medusa_heads?)\.",
    # Towers, which text does not pass through.
    r"^(model\.)?(\w*(vision|visual|audio)\w*|(multi_?modal|mm)_projector)\.",
    # Constants that older versions of transformers saved, and that the config determines.
    r"(^|\.)(\w*inv_freq|position_ids|masked_bias|causal_mask|_float_tensor|_extra_state)$",
    r"\.(attn|attention)\.bias$",
    # What an encoder keeps from its pre-training.
    r"(^|\.)(pooler|seq_relationship)\.",
)
_LANGUAGE_HEAD = r"(^|\.)(lm_head|embed_out|cls\.predictions)\."
_SCORING_HEAD = r"^(\w+\.)?(v_head|(\w+_)?(value|reward|score|classifier)s?(_head|_layer)?)\."
_EXPERT = re.compile(r"\.experts\.\d+\.")
# LLaMA-Factory saves a value head beside the language model.
HEAD_FILES = ("value_head.safetensors", "value_head.bin")


def unused_keys(stored: dict[str, Tensor], models: list[Any], gives_scores: bool) -> list[str]:
    """Return the keys that none of these forms of a model has, and that could matter in its role.

    A model that `gives_scores` has no use for a language head, and any other none for a value head.
    """
    keys = list(stored)
    patterns = [*_NEVER_USED, _LANGUAGE_HEAD if gives_scores else _SCORING_HEAD]
    for model in models:
        keys = _without_a_place(keys, model)
        patterns += _declared_unused(model)
    keys = [key for key in keys if not any(re.search(pattern, key) for pattern in patterns)]
    if gives_scores:  # a language head that has been cut down to one output is a value head
        heads = [key for key in stored if re.search(_LANGUAGE_HEAD, key)]
        return sorted(keys + [key for key in heads if _is_in_linear_head(key, stored)])
    return sorted(key for key in keys if not _is_in_linear_head(key, stored))


def _without_a_place(keys: list[str], model: Any) -> list[str]:
    """Return the keys that the model has no tensor for."""
    rules = weight_files.NameRules(model)
    # The rules are slow, and treat all of a layer's experts alike.
    in_model = functools.cache(rules.in_model)
    keys = [key for key in keys if key not in rules.state]
    return [key for key in keys if in_model(_EXPERT.sub(".experts.0.", key))[0] is None]


def _declared_unused(model: Any) -> Iterator[str]:
    """Yield patterns for the tensors that a model's class or its config says it does without."""
    for module in model.modules():
        yield from getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    yield from draft_layers(model.config.get_text_config())


def draft_layers(config: Any) -> Iterator[str]:
    """Yield patterns for DeepSeek's drafting layers, which are numbered on from the model's own."""
    for index in range(sizes.largest(config, "num_nextn_predict_layers")):
        yield rf"\.layers\.{sizes.depth(config) + index}\."


def _is_in_linear_head(key: str, stored: dict[str, Tensor]) -> bool:
    """Return whether a key belongs to a layer with one output, outside the numbered blocks."""
    module, _, kind = key.rpartition(".")
    weight = stored.get(f"{module}.weight")
    is_in_block = weight_files.block_of(key) != key and not re.search(_SCORING_HEAD, key)
    if weight is None or kind not in ("weight", "bias") or is_in_block:
        return False
    return weight.dim() == 2 and len(weight) == 1


def value_head(unused: list[str], stored: dict[str, Tensor], width: int) -> list[str]:
    """Return the keys of the trained value head among the unused ones, whatever its name.

    That is their only linear layer from the model's width to one number.
    """
    keys = [key for key in unused if _is_in_linear_head(key, stored)]
    weights = [stored[key] for key in keys if key.endswith("weight")]
    if len(weights) == 1 and weights[0].shape[1] == width:
        return keys
    return []
