"""Lets users' code import verl's scorers, from a verl that is installed without its dependencies.

Those include Ray and an older transformers. The scorers need neither, but the `__init__.py` files
of the packages around them do.

Worker processes load this file, so it imports no torch.
"""

import importlib
import importlib.util
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from picoverl.errors import first_line

SCORERS = "verl.utils.reward_score"
INSTALL = "pip install --no-deps verl==0.9.1 mathruler pylatexenc"
if sys.version_info >= (3, 13):  # verl's limit is for its trainer
    INSTALL += " --ignore-requires-python"
OTHER_IMPORTS = (
    f"Remove that import: of verl, only {SCORERS} is supported. BaseTool and ToolResponse are in "
    "picoverl.tools."
)

_OUTER_PACKAGES = ("verl", "verl.utils")
_FORMER_NAMES = {f"{SCORERS}.math": f"{SCORERS}.math_reward"}


class _PartialLoader(SourceFileLoader):
    """Runs a package's `__init__.py` as far as its first import that fails."""

    def exec_module(self, module: ModuleType) -> None:
        with suppress(ImportError):
            super().exec_module(module)


def find_spec(name: str, path: Any) -> ModuleSpec | None:
    """Return how to load one of verl's modules, or None to load it as usual."""
    spec = PathFinder.find_spec(name, path)
    if spec and spec.origin and name in _OUTER_PACKAGES:
        spec.loader = _PartialLoader(name, spec.origin)
    if not spec and name in _FORMER_NAMES:
        renamed = PathFinder.find_spec(_FORMER_NAMES[name], path)
        return renamed and importlib.util.spec_from_file_location(name, renamed.origin)
    return spec


def problem(imported: Collection[str]) -> str | None:
    """Return why code that imports these names could not use verl's scorers, and the fix."""
    scorers = sorted(name for name in imported if name.startswith(SCORERS))
    for name in scorers:
        module, _, member = name.rpartition(".")
        try:
            if member != "*" and not hasattr(sys.modules.get(module), member):
                importlib.import_module(name)
        except Exception as error:
            missing = getattr(error, "name", None)
            if isinstance(error, ModuleNotFoundError) and not str(missing).startswith(SCORERS):
                return f"imports verl's scorers, which need {missing}. Run `{INSTALL}`"
            return (
                f"cannot import {name}: {first_line(error)}. If it is your own addition to verl, "
                "put that verl in the working directory or on PYTHONPATH"
            )

    # Without math-verify, verl's module of that name scores every answer 0.
    if f"{SCORERS}.math_verify" in scorers and not importlib.util.find_spec("math_verify"):
        return "imports verl's math_verify. Run `pip install math-verify`"
    return None
