"""Keeps a record on disk for each prompt with media, and finds it from the prompt's ids.

In those ids, each placeholder token is replaced by minus the record's number, which is a hash of
the record. Prompts with different media therefore have different ids, so batches, caches and shared
prefixes need to know nothing else about media. Pixels are read only when a model needs them.

A record has the prompt's `text`, its `ids` with the real placeholders, the path of the `processor`,
that processor's `options`, and a list of items under "image", "video" or "audio". An item has its
`files`, a `digest` of their content, and for a video its sampling options.
"""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from picoverl.errors import ConfigError
from picoverl.prompts.rows import media_folder, write_once

Record = dict[str, Any]
Item = dict[str, Any]
Stamp = list[int] | None  # changes when a file does; None if the file is missing


def path_of(number: int) -> Path:
    return media_folder() / f"{number}.json"


def add(record: Record) -> int:
    """Write a record, and return its number."""
    content = json.dumps(record, sort_keys=True).encode()
    number = int.from_bytes(hashlib.sha256(content).digest()[:8], "big") >> 2  # it fits an int64
    write_once(path_of(number), content)
    return number


@functools.lru_cache(256)
def read(number: int) -> Record:
    try:
        return dict(json.loads(path_of(number).read_text()))
    except (OSError, ValueError):
        raise ConfigError(
            f"{path_of(number)} has gone, and with it a prompt's media. Start the run again, with "
            "the data that it had."
        ) from None


def number_in(ids: Tensor) -> int:
    """Return the number of the record that these ids refer to."""
    return -int(ids.min())


def record_of(ids: Tensor) -> Record:
    return read(number_in(ids))


def stamp(path: str) -> Stamp:
    file = Path(path)
    if not file.exists():
        return None
    if file.parent == media_folder():  # named by its content, so it can only disappear
        return []
    status = file.stat()
    return [status.st_size, status.st_ctime_ns]


def changed_since(stamps: dict[str, Stamp]) -> list[tuple[str, Stamp]]:
    """Return the path and the new stamp of each file whose stamp is no longer the given one."""
    changed = []
    for path, old in stamps.items():
        if (new := stamp(path)) != old:
            changed.append((path, new))
    return changed
