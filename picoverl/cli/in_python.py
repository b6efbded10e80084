"""`picoverl.train`: the stage files, run inside a program that may have modules of their names."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from picoverl.cli.commands import FORKED, STAGES

NAMES = [Path(name).stem for name in FORKED if name.endswith(".py")]
_ours: dict[str, ModuleType] = {}


@contextmanager
def stage_files() -> Iterator[Any]:
    """Gives train_ppo.py: the one that the program has imported, which may be a fork, or ours."""
    if "train_ppo" in sys.modules:
        yield sys.modules["train_ppo"]
        return
    theirs = {name: sys.modules.pop(name) for name in NAMES if name in sys.modules}
    same = {
        k: x for k, x in theirs.items() if getattr(x, "__file__", "") == str(STAGES / f"{k}.py")
    }
    sys.modules.update(_ours or same)
    sys.path.insert(0, str(STAGES))
    try:
        yield importlib.import_module("train_ppo")
    finally:
        sys.path.remove(str(STAGES))
        _ours.update({name: sys.modules.pop(name) for name in NAMES if name in sys.modules})
        sys.modules.update(theirs)


def train(settings: Mapping[str, Any]) -> Any:
    with stage_files() as train_ppo:
        return train_ppo.main(train_ppo.settings.from_dict(settings))
