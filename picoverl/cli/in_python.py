"""`picoverl.train`: run the stage files inside another program.

That program may have its own modules named `config` or `data`. So the stage files are in
`sys.modules` only while they run. The extensions go in and out with them, because an extension
keeps the classes of the stage files that it was first imported with.
"""

import importlib
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import picoverl
from picoverl.cli.fork import STAGES, refuse_other_fork
from picoverl.runner.user_imports import STAGE_MODULES

EXTENSIONS = "picoverl.extensions"
_our_modules: dict[str, ModuleType] = {}  # kept between runs, with what they have cached
_one_run_at_a_time = threading.Lock()  # runs share the process group, and the swapped modules


def train(settings: Mapping[str, Any]) -> Path:
    refuse_other_fork()
    try:
        with _one_run_at_a_time, stage_files() as train_ppo:
            return train_ppo.main(train_ppo.settings.from_dict(settings))
    except RuntimeError as error:
        if not threading.main_thread().is_alive():  # Python then refuses to start thread pools
            error.add_note("The main thread has ended. Have it join the thread that trains.")
        raise


@contextmanager
def stage_files() -> Iterator[Any]:
    """Yield the module train_ppo: the one that the program has imported, or else this package's."""
    if "train_ppo" in sys.modules:
        yield sys.modules["train_ppo"]
        return

    their_modules = swap_modules(_our_modules)
    if not _our_modules:  # the program may have imported our algos.py, and registered a loss in it
        for name, module in their_modules.items():
            if getattr(module, "__file__", None) == str(STAGES / f"{name}.py"):
                sys.modules[name] = module
    sys.path.insert(0, str(STAGES))
    try:
        yield importlib.import_module("train_ppo")
    finally:
        sys.path.remove(str(STAGES))
        _our_modules.update(swap_modules(their_modules))


def swap_modules(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    """Replace the loaded stage files and extensions with these, and return the replaced ones."""
    replaced = {}
    for name, module in list(sys.modules.items()):
        if module is None:  # it blocks an import: see picoverl/__init__.py
            continue
        if name in STAGE_MODULES or name == EXTENSIONS or name.startswith(f"{EXTENSIONS}."):
            replaced[name] = sys.modules.pop(name)
    sys.modules.update(modules)

    # A subpackage is also an attribute of its parent.
    vars(picoverl).pop("extensions", None)
    if EXTENSIONS in modules:
        vars(picoverl)["extensions"] = modules[EXTENSIONS]
    return replaced
