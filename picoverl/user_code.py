"""Loads a function or a class from a Python file that a setting names."""

import hashlib
import importlib.machinery
import importlib.util
import json
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from picoverl.errors import ConfigError, did_you_mean, first_line

IN_MEMORY: dict[str, Any] = {}  # what a Python program has passed in place of a file, by its "path"


class Outcome(NamedTuple):
    """How one call of such code ended, whether it ran in a thread or in a process."""

    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False

    @classmethod
    def late(cls, timeout: float) -> "Outcome":
        return cls(error=TimeoutError(f"no answer within {timeout:g} s"), timed_out=True)


def load(section: str, path: str, name: str) -> Any:
    """`section` holds the settings `path` and `name`."""
    module = load_module(f"{section}.path", path)
    if not callable(getattr(module, name, None)):
        hint = did_you_mean(name, vars(module))
        raise ConfigError(f"{section}.name: {path} defines no {name}.{hint}")
    return getattr(module, name)


def load_module(key: str, path: str) -> ModuleType:
    if isinstance(IN_MEMORY.get(path), ModuleType):
        return IN_MEMORY[path]
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise ConfigError(f"{key}: there is no file {path}. Check the path.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # it may import its neighbours
    module_name = _name_for(file)
    loader = importlib.machinery.SourceFileLoader(module_name, str(file))
    spec = importlib.machinery.ModuleSpec(module_name, loader, origin=str(file))
    spec.has_location = True
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = "".join([f":{f.lineno}" for f in frames if f.filename == str(file)][-1:])
        raise ConfigError(
            f"{key}: importing {path}{line} raised {type(error).__name__}: "
            f"{first_line(error)}. Fix that file."
        ) from None
    return module


def import_module(key: str, name: str) -> ModuleType:
    """By its name, or by the path of its file."""
    if name.endswith(".py") or "/" in name:
        return load_module(key, name)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise ConfigError(
            f"{key}: importing {name} raised {type(error).__name__}: {first_line(error)}. "
            "Name a module that is installed, or a Python file."
        ) from None


def _name_for(file: Path) -> str:
    """Its own, by which a process that it spawns can import it. But that may well be taken."""
    importlib.invalidate_caches()
    with suppress(ValueError, ImportError):
        spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
        is_stage = file.stem in ("config", "data", "rollout", "rewards", "algos", "workers")
        if spec and spec.origin == str(file) and not is_stage:
            return file.stem
    return f"picoverl_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"


def as_text(value: Any) -> str:
    """What the model is shown of a tool's or an environment's answer."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)
