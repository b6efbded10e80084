"""Plumbing for the stage files. Nothing in this package imports them."""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


PARENT = os.getppid()  # noted before the slow imports, during which it may die

# No telemetry, and no chatter from other libraries. They read these variables when they are
# imported, hence the place. To hear one of them again, set its variable yourself.
for _name, _value in {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages, so that a large host tensor is cheap to make
}.items():
    os.environ.setdefault(_name, _value)

# Packs differ in length, and would leave a GPU's memory full of gaps. torch has two names for this.
if "PYTORCH_ALLOC_CONF" not in os.environ:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def train(settings: Mapping[str, Any]) -> Path:
    """Train in this process, with settings by their dotted keys. Returns the run folder."""
    return Path(importlib.import_module("picoverl.cli.in_python").train(settings))


_compat.install(globals())
