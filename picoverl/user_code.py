"""Loads a function or a class that a setting names, and finds out which arguments it takes."""

import functools
import hashlib
import importlib.util
import inspect
import json
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from picoverl.errors import ConfigError, did_you_mean, first_line
from picoverl.runner import user_imports, user_pools

# The objects that a Python program has passed in place of files, by their made-up paths.
IN_MEMORY: dict[str, Any] = {}
# The files that this run has imported, by path and time. A file that several settings name runs
# once: a second run would start its pools again, and leave its first functions unpicklable.
LOADED: dict[tuple[Path, int], ModuleType] = {}


def load(section: str, path: str, name: str) -> Any:
    """Return the function or class that the settings `path` and `name` of this section name."""
    module = load_module(f"{section}.path", path)
    if not callable(getattr(module, name, None)):
        hint = did_you_mean(name, vars(module))
        raise ConfigError(f"{section}.name: {path} defines no {name}.{hint}")
    return getattr(module, name)


def load_module(key: str, path: str) -> ModuleType:
    """Run a Python file, and return it as a module. `key` is the setting that names it."""
    if isinstance(IN_MEMORY.get(path), ModuleType):
        return IN_MEMORY[path]
    if path.startswith("pkg://"):  # verl's way to name a module
        module = import_module(key, _module_in(path))
        _check_verls_scorers(key, file_of(path))
        return module
    file = file_of(path).resolve()
    if not file.is_file():
        raise ConfigError(f"{key}: there is no file {path}. Check the path.")
    version = (file, file.stat().st_mtime_ns)
    if version in LOADED:
        return LOADED[version]
    user_imports.add_folders(file)
    _check_verls_scorers(key, file)

    spec = user_imports.file_spec(_module_name(file), str(file))
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        with user_pools.importing(functools.partial(load_module, key, str(file))):
            spec.loader.exec_module(module)
    except Exception as error:
        location = path
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.filename == str(file):
                location = f"{path}:{frame.lineno}"
        raise ConfigError(
            f"{key}: importing {location} raised {type(error).__name__}: "
            f"{first_line(error)}. {_fix_for(error)}"
        ) from None
    LOADED[version] = module
    return module


def file_of(path: str) -> Path:
    """Return the file that a path stands for. A module that it names must have been imported."""
    if path.startswith("pkg://"):
        module = sys.modules.get(user_imports.full_name(_module_in(path)))
        path = getattr(module, "__file__", None) or path
    return Path(path.removeprefix("file://")).expanduser()


def _module_in(path: str) -> str:
    return path.removeprefix("pkg://").replace("/", ".")


def _fix_for(error: Exception) -> str:
    if isinstance(error, ImportError) and str(error.name).partition(".")[0] == "verl":
        from picoverl.extensions import verl_imports

        return verl_imports.OTHER_IMPORTS
    return "Fix that file."


def _check_verls_scorers(key: str, file: Path) -> None:
    """Refuse a file that could not import them, even if it would try only when it is called."""
    imported = user_imports.imported_names(file)
    if any(name.startswith("verl.") for name in imported):
        from picoverl.extensions import verl_imports

        if problem := verl_imports.problem(imported):
            raise ConfigError(f"{key}: {file} {problem}.")


def fingerprint(path: str) -> str | None:
    """Return a hash of a file, or of the source of the objects passed in its place, if any."""
    try:
        if path in IN_MEMORY:
            objects = filter(callable, vars(IN_MEMORY[path]).values())
            content = "".join(map(inspect.getsource, objects)).encode()
        else:
            content = file_of(path).read_bytes()
    except (OSError, TypeError):  # it is no file, or an object has no source
        return None
    return hashlib.sha256(content).hexdigest()[:32]


def import_module(key: str, name: str) -> ModuleType:
    """Import a module by its name, or by the path of its file."""
    if name.endswith(".py") or "/" in name:
        return load_module(key, name)
    user_imports.add_folders()
    try:
        with user_pools.importing(functools.partial(import_module, key, name)):
            return importlib.import_module(user_imports.full_name(name))
    except Exception as error:
        raise ConfigError(
            f"{key}: importing {name} raised {type(error).__name__}: {first_line(error)}. "
            "Name a module that is installed, or a Python file."
        ) from None


def _module_name(file: Path) -> str:
    """Return a name by which a process that the file spawns can import it: its own, if free."""
    importlib.invalidate_caches()
    if file.stem.isidentifier() and file.stem not in user_imports.STAGE_MODULES:
        with suppress(ValueError, ImportError):
            spec = importlib.util.find_spec(file.stem)
            if spec and spec.origin == str(file):
                return file.stem
    return user_imports.name_by_path(file)


# A user's function says by its parameters' names which arguments it wants.


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a function's parameters, without *args and **kwargs."""
    named = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            named[name] = parameter
    return named


def required_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters that have no default."""
    parameters = named_parameters(function).values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def accepted_names(function: Callable[..., Any], names: Iterable[str]) -> list[str]:
    """Return those of `names` that a function takes. If it has **kwargs, it takes them all."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return list(names)
    return [name for name in names if name in parameters]


def as_text(value: Any) -> str:
    """Return the text that the model is shown for a tool's or an environment's reply."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return str(value)
