"""Writes files and folders so that they appear complete or not at all, even after a crash."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from picoverl.errors import ConfigError, first_line

PARTIAL = ".partial-"  # the prefix of anything that is being written or deleted


def partial(path: Path) -> Path:
    """Return the name that `path` has until it is complete."""
    return path.with_name(PARTIAL + path.name)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write in the block into a `ConfigError` that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot write {path}: {first_line(error)}. Free some space, or choose another folder."
        ) from None


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write or replace a text file."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial(path).open("w", encoding="utf-8") as file:
            file.writelines(lines)
        _flush(partial(path))
        partial(path).replace(path)


def publish(folder: Path) -> None:
    """Move the finished `partial(folder)` into place. An old `folder` is deleted."""
    draft = partial(folder)
    for path in [*draft.rglob("*"), draft]:
        _flush(path)
    old = partial(folder.with_name(f"old-{folder.name}"))
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    _flush(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It replaces `folder` if the block succeeds."""
    draft = partial(folder)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            publish(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def delete(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that no half-deleted folder keeps its name."""
    shutil.rmtree(folder.rename(partial(folder)))
