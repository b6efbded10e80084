"""The library under the stage files: the mechanisms that every run needs.

It imports the stage files (train_ppo.py and its six neighbours) only for type annotations. The
exceptions are `picoverl.cli` and `picoverl.extensions`, which may import anything.
"""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__version__ = "0.2.0"

PARENT = os.getppid()  # noted before the slow imports, during which the parent may die

# Turn off telemetry and other libraries' chatter. They read these variables when they are
# imported, so this must come first. A variable that you have set yourself is left alone.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers fetches code as it loads a model
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
os.environ.setdefault("DATASETS_VERBOSITY", "error")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

# Huge pages make a large host tensor cheap to allocate.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Micro-batches differ in length, which would fragment a GPU's memory. torch reads either name.
if "PYTORCH_ALLOC_CONF" not in os.environ:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

# If a fork has deleted its extensions, an editable install would silently supply the checkout's.
if not Path(__file__).with_name("extensions").is_dir():
    sys.modules["picoverl.extensions"] = None  # type: ignore[assignment]  # importing it now fails


def without_expanding(allocator_settings: str) -> str:
    """Return these settings of torch's allocator, with expandable segments turned off."""
    return re.sub(
        r"expandable_segments\s*:\s*True", "expandable_segments:False", allocator_settings
    )


def train(settings: Mapping[str, Any]) -> Path:
    """Train in this process, with settings given by their dotted keys. Return the run folder."""
    from picoverl.cli import in_python

    return in_python.train(settings)
