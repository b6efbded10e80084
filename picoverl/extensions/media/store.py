"""How media travel: as numbers among a prompt's token ids.

A prompt with media has a record on disk, with its text and its files. In its ids, each placeholder
is minus that record's number. So prompts with other pictures have other ids, and batches, caches
and shared prefixes need know no more. Pixels are read only when a model wants them.
"""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import datasets
import torch
from torch import Tensor

from picoverl.errors import ConfigError

KINDS = ("image", "video", "audio")


def folder() -> Path:
    """Beside the prompt cache, which each machine fills for itself."""
    return Path(datasets.config.HF_DATASETS_CACHE, "picoverl_media")


def _write(path: Path, content: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(path)


def keep(content: bytes) -> str:
    """For what a data file holds as bytes: the path of a file with them."""
    _write(path := folder() / hashlib.sha256(content).hexdigest()[:32], content)
    return str(path)


def path_of(number: int) -> Path:
    return folder() / f"{number}.json"


def add(record: dict[str, Any]) -> int:
    content = json.dumps(record, sort_keys=True).encode()
    number = int.from_bytes(hashlib.sha256(content).digest()[:8], "big") >> 2
    _write(path_of(number), content)
    return number


@functools.lru_cache(256)
def record(number: int) -> dict[str, Any]:
    try:
        return dict(json.loads(path_of(number).read_text()))
    except (OSError, ValueError):
        raise ConfigError(
            f"{path_of(number)} has gone, and with it a prompt's media. Start the run again, with "
            "the data that it had."
        ) from None


def has_media(ids: Tensor) -> bool:
    return bool(len(ids) and ids.min() < 0)


def number_in(ids: Tensor) -> int:
    return -int(ids.min())


def with_placeholders(ids: Tensor) -> Tensor:
    """With the model's own placeholders. `ids` start with a whole prompt."""
    if not has_media(ids):
        return ids
    prompt = torch.tensor(record(number_in(ids))["ids"])
    return torch.cat([prompt, ids[len(prompt) :]])


def files_in(ids: Tensor, field: str = "files") -> dict[str, list[Any]]:
    """By kind: each item's files, or their `digest`."""
    own = record(number_in(ids))
    return {kind: [item[field] for item in own[kind]] for kind in KINDS if kind in own}
