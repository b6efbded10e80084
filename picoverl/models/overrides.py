"""Applies override_config to a model's config. Each change either takes effect or is refused."""

import copy
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from picoverl.errors import ConfigError, did_you_mean

Fields = dict[str, Any]
Written = dict[tuple[str, ...], Any]  # the values that were set, by their paths in the config

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # two names for one field
_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor")  # older files have these at the top level
_UNSCALED_ROPE_KEYS = (*_ROPE_FIELDS, "rope_type", "mrope_section", "mrope_interleaved")
_ROPE_KEYS = (
    *RopeParameters.__annotations__,
    *_UNSCALED_ROPE_KEYS,
    "mscale",
    "mscale_all_dim",
    "truncate",
)
# transformers derives `layer_types` from these fields, but only if it is not stored.
_LAYER_TYPE_FIELDS = (
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "full_attention_interval",
)


def applied(config: PreTrainedConfig, path: str, changes: Fields, key: str) -> PreTrainedConfig:
    """Return the config as if config.json had these changes. `key` is the setting with them."""
    stored, _ = PreTrainedConfig.get_config_dict(path)
    written = _write(stored, config, changes, key)
    try:
        changed = type(config).from_dict(stored)
    except (ValueError, KeyError, TypeError, StrictDataclassError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"{key} does not suit {path}: {reason}") from None

    for (*sections, name), value in written.items():
        owner = changed
        for section in sections:
            owner = getattr(owner, section)
        actual = owner.to_dict().get(name, value)
        if actual != value and not isinstance(value, dict):
            raise ConfigError(
                f"{key}.{name}: the model's other fields turn {value!r} into {actual!r}. "
                "Change those too, or drop this."
            )
    changed.name_or_path = config.name_or_path
    return changed


def _write(stored: Fields, config: PreTrainedConfig, changes: Fields, key: str) -> Written:
    """Write the changes into `stored`, and return those that are not RoPE's."""
    known = [*stored, *config.to_dict(), *config.attribute_map]
    has_rope = bool(getattr(config, "rope_parameters", None))
    if has_rope:
        known += [*_ROPE_SECTIONS, *_ROPE_FIELDS]
    text_config = getattr(config, "text_config", None)
    written: Written = {}

    def write_section(section: str, fields: Fields, key: str) -> None:
        inner = _write(stored.setdefault(section, {}), getattr(config, section), fields, key)
        for path, value in inner.items():
            written[section, *path] = value

    for name, value in changes.items():
        if name in config.sub_configs and isinstance(value, dict):
            write_section(name, value, f"{key}.{name}")
            continue
        # In a multimodal wrapper, a field of the language model goes to the language model.
        if text_config and name not in known:
            write_section("text_config", {name: value}, key)
            continue
        if text_config and (hasattr(text_config, name) or name in _ROPE_FIELDS):
            write_section("text_config", {name: value}, key)  # and to the wrapper, which has it too

        if name not in known:
            hint = did_you_mean(name, known)
            raise ConfigError(f"{key}.{name}: the model has no such field.{hint}")
        if has_rope and name in (*_ROPE_SECTIONS, *_ROPE_FIELDS):
            _write_rope(stored, config, name, value, f"{key}.{name}")
            continue
        name = config.attribute_map.get(name, name)
        if isinstance(value, dict) and isinstance(stored.get(name), dict):
            stored[name] = stored[name] | value
        else:
            stored[name] = value
        if name in _LAYER_TYPE_FIELDS and "layer_types" not in changes:
            stored.pop("layer_types", None)
        written[name,] = value
    return written


def _write_rope(stored: Fields, config: PreTrainedConfig, name: str, value: Any, key: str) -> None:
    is_old_format = "rope_scaling" in stored or "rope_type" not in str(
        stored.get("rope_parameters")
    )
    if is_old_format:
        stored.pop("rope_scaling", None)
        stored["rope_parameters"] = copy.deepcopy(config.rope_parameters)
    rope = stored["rope_parameters"]
    if name in _ROPE_FIELDS:
        stored[name] = value
        value = {name: value}
    if not isinstance(value, dict | None):
        raise ConfigError(f"{key} must be a mapping, such as {{rope_type: yarn, factor: 4.0}}.")

    # Some models have RoPE parameters for each layer type.
    if "full_attention" not in rope:
        _change_rope(rope, value, key)
    elif value and value.keys() <= rope.keys():
        for layer_type, fields in value.items():
            _change_rope(rope[layer_type], fields, key)
    else:  # as in older files, a change that names no layer type is for full attention
        _change_rope(rope["full_attention"], value, key)


def _change_rope(rope: Fields, changes: Fields | None, key: str) -> None:
    """Update one set of RoPE parameters. None turns the scaling off."""
    if changes is None:
        changes = {"rope_type": "default"}
    changes = dict(changes)
    if "type" in changes:  # the older name of rope_type
        changes.setdefault("rope_type", changes.pop("type"))
    old_type = rope.get("rope_type")
    new_type = changes.get("rope_type", old_type)

    for name in changes:
        if name not in rope and name not in _ROPE_KEYS:
            hint = did_you_mean(name, _ROPE_KEYS)
            raise ConfigError(f"{key}.{name}: there is no such field.{hint}")
        if new_type == "default" and name not in _UNSCALED_ROPE_KEYS:
            raise ConfigError(f"{key}.{name} does nothing without a rope_type, such as yarn.")
    if new_type not in ("default", old_type, *ROPE_INIT_FUNCTIONS):
        known = ", ".join(ROPE_INIT_FUNCTIONS)
        raise ConfigError(f"{key}: no rope_type is {new_type}. Use {known}.")

    if new_type != old_type:
        for name in rope.keys() - set(_UNSCALED_ROPE_KEYS):  # these belong to the old scaling
            del rope[name]
    rope |= changes
