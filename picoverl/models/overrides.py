"""override_config: changes to a model's config, each of which takes effect or is refused."""

import copy
from collections.abc import Iterator
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from picoverl.errors import ConfigError, did_you_mean

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # one field with two names
_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor")  # older files have them at the top
_UNSCALED = (*_ROPE_FIELDS, "rope_type", "mrope_section", "mrope_interleaved")
_ROPE_KEYS = (*RopeParameters.__annotations__, *_UNSCALED, "mscale", "mscale_all_dim", "truncate")
_DECIDE_LAYER_TYPES = (
    "use_sliding_window",
    "max_window_layers",
    "sliding_window_pattern",
    "full_attention_interval",
)


def applied(
    config: PreTrainedConfig, path: str, changes: dict[str, Any], key: str
) -> PreTrainedConfig:
    """As if the changes were written into config.json. `key` is the setting that holds them."""
    stored, _ = PreTrainedConfig.get_config_dict(path)
    written = list(_write(stored, config, changes, key))
    try:
        changed = type(config).from_dict(stored)
    except (ValueError, KeyError, TypeError, StrictDataclassError) as error:
        raise ConfigError(f"{key} does not suit {path}: {' '.join(str(error).split())}") from None
    for sections, name, value in written:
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


def _write(
    stored: dict[str, Any], config: PreTrainedConfig, changes: dict[str, Any], key: str
) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Changes `stored`. Yields the sections, name and value of each plain field that it sets."""
    known = [*stored, *config.to_dict(), *config.attribute_map]
    known += [*_ROPE_SECTIONS, *_ROPE_FIELDS] if getattr(config, "rope_parameters", None) else []
    text = getattr(config, "text_config", None)
    for name, value in changes.items():
        # In a wrapper, a field of the language model's goes to the language model.
        is_of_text = text and (hasattr(text, name) or name in _ROPE_FIELDS or name not in known)
        inner = {"text_config": {name: value}} if is_of_text else {}
        if name in config.sub_configs and isinstance(value, dict):
            inner = {name: value}
        for section, fields in inner.items():
            own, where = stored.setdefault(section, {}), f"{key}.{name}" if section == name else key
            for sections, *field in _write(own, getattr(config, section), fields, where):
                yield (section, *sections), field[0], field[1]
        if inner and (name in inner or name not in known):
            continue
        if name not in known:
            raise ConfigError(
                f"{key}.{name}: the model has no such field.{did_you_mean(name, known)}"
            )
        if name in _ROPE_SECTIONS + _ROPE_FIELDS and getattr(config, "rope_parameters", None):
            _write_rope(stored, config, name, value, f"{key}.{name}")
            continue
        name = config.attribute_map.get(name, name)
        are_mappings = isinstance(value, dict) and isinstance(stored.get(name), dict)
        stored[name] = stored[name] | value if are_mappings else value
        if name in _DECIDE_LAYER_TYPES and "layer_types" not in changes:
            stored.pop("layer_types", None)
        yield (), name, value


def _write_rope(
    stored: dict[str, Any], config: PreTrainedConfig, name: str, value: Any, key: str
) -> None:
    if "rope_scaling" in stored or "rope_type" not in str(stored.get("rope_parameters")):
        stored.pop("rope_scaling", None)
        stored["rope_parameters"] = copy.deepcopy(config.rope_parameters)
    rope = stored["rope_parameters"]
    if name in _ROPE_FIELDS:
        stored[name], value = value, {name: value}
    if not isinstance(value, dict | None):
        raise ConfigError(f"{key} must be a mapping, such as {{rope_type: yarn, factor: 4.0}}.")
    if "full_attention" not in rope:
        return _change_rope(rope, value, key)
    # Each kind of layer has its own. As in older files, a change is for those that see everything.
    by_kind = value if value and value.keys() <= rope.keys() else {"full_attention": value}
    for kind, fields in by_kind.items():
        _change_rope(rope[kind], fields, key)


def _change_rope(rope: dict[str, Any], changes: dict[str, Any] | None, key: str) -> None:
    changes = {"rope_type": "default"} if changes is None else dict(changes)
    if "type" in changes:  # its older name
        changes.setdefault("rope_type", changes.pop("type"))
    for name in changes.keys() - {*rope, *_ROPE_KEYS}:
        raise ConfigError(f"{key}.{name}: there is no such field.{did_you_mean(name, _ROPE_KEYS)}")
    kind = changes.get("rope_type", rope.get("rope_type"))
    if kind not in ("default", rope.get("rope_type"), *ROPE_INIT_FUNCTIONS):
        raise ConfigError(f"{key}: no rope_type is {kind}. Use {', '.join(ROPE_INIT_FUNCTIONS)}.")
    if kind == "default":
        for name in changes.keys() - {*_UNSCALED}:
            raise ConfigError(f"{key}.{name} does nothing without a rope_type, such as yarn.")
    if kind != rope.get("rope_type"):
        for name in rope.keys() - {*_UNSCALED}:  # they belong to the other kind of scaling
            del rope[name]
    rope |= changes
