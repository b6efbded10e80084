"""Lets a Python program give a function, a class or rows, where a command line names a file."""

import hashlib
import json
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

from picoverl import user_code
from picoverl.errors import ConfigError


def as_paths(settings: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The same settings, with each object put aside under a made-up path."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        is_list = isinstance(value, list | tuple) and len(value) > 0
        if is_list and key.endswith("_files") and all(isinstance(row, dict) for row in value):
            # By its content, so that a resumed run notices other rows.
            digest = hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
            found[key] = f"python:rows-{digest}"
            user_code.IN_MEMORY[found[key]] = value
        elif callable(value) or (is_list and all(map(callable, value))):
            if not (f"{key}.path" in known and f"{key}.name" in known):
                raise ConfigError(f"{key}: only a section with a path and a name takes an object.")
            module, names = ModuleType(key), list[str]()
            for each in value if is_list else [value]:
                name = getattr(each, "__name__", type(each).__name__)
                names.append(f"{name}_{len(names)}" if name in names else name)
                setattr(module, names[-1], each)
            found[f"{key}.path"] = path = f"python:{key}-{len(user_code.IN_MEMORY)}"
            found[f"{key}.name"] = names if is_list else names[0]
            user_code.IN_MEMORY[path] = module
        else:
            found[key] = value
    return found
