"""Looks up verl's keys, values and files in the tables."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from picoverl import errors
from picoverl.compose.values import plain
from picoverl.extensions.verl import tables


def our_name(verl_key: str, our_keys: Collection[str] = ()) -> str:
    """Return a key without verl's prefix, and renamed unless it is one of `our_keys`."""
    key = without_prefix(verl_key)
    for old, new in tables.RENAMED.items():
        if key in our_keys:
            break
        key = _pattern(old).sub(new, key)
    return key


def ppo_name(sft_key: str, engine: str) -> str:
    """Return the key of verl's PPO command that means what this one of its SFT command does."""
    section = engine if engine in tables.LAYOUT_ENGINES else "fsdp_config"
    for old, new in tables.SFT_RENAMED.items():
        if matches(old, sft_key):
            return _pattern(old).sub(new.format(engine=section), sft_key)
    return sft_key


def class_of(verl_key: str, our_keys: Collection[str] = ()) -> str:
    """Return "same", "renamed", "unsupported" or "not needed"."""
    key = our_name(verl_key, our_keys)
    if key not in our_keys:
        if any(rules_for(key)):
            return "unsupported"
        for section, names in tables.NOT_NEEDED.items():
            if matches(f"{section}.({names})".lstrip("."), key):
                return "not needed"
    if key == without_prefix(verl_key):
        return "same"
    return "renamed"


def rules_for(key: str) -> Iterator[tables.Rule]:
    """Yield the rules that limit a key's values."""
    for rule in tables.UNSUPPORTED:
        if matches(rule.keys, key):
            yield rule


def is_listed(key: str, value: Any, table: tables.Values) -> bool:
    """Return whether a table has this value for this key."""
    return any(matches(keys, key) and value in listed for keys, listed in table.items())


def is_file_of_defaults(name: str) -> bool:
    """Return whether `group/option` is a file of verl's that only states its defaults."""
    return matches(tables.FILES_OF_DEFAULTS, name)


def advice(key: str, value: Any) -> str | None:
    """Return what to use in place of a value that verl has and picoverl lacks."""
    for keys, values, text in tables.ADVICE:
        if matches(keys, key) and plain(value) in values:
            return text.format(plain(value))
    return None


def unknown_choice(key: str, value: str, known: Collection[str]) -> str:
    """Return the message for a value that is not `known`, with advice if it is one of verl's."""
    if text := advice(key, value):
        return f"{key}: {text}"
    return errors.unknown_choice(key, value, known)


def without_prefix(key: str) -> str:
    return re.sub(r"^actor_rollout_ref\.(?=actor|ref|rollout|model|hybrid_e|nccl_t)", "", key)


def matches(keys: str, key: str) -> bool:
    """Return whether an entry of a table covers a key."""
    return bool(_pattern(keys).match(key))


@functools.cache
def _pattern(keys: str) -> re.Pattern[str]:
    keys = re.sub(r"(?<!\\w)\*", "[^.]+", keys.replace(".", r"\."))
    return re.compile(rf"^(?:{keys})(?=\.|$)", re.VERBOSE)
