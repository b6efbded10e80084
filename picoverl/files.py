"""Writes that appear whole or not at all, even if the process or the machine dies."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from picoverl.errors import ConfigError, first_line

PARTIAL = ".partial-"  # the prefix of anything that is being written or deleted


def partial(path: Path) -> Path:
    return path.with_name(PARTIAL + path.name)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot write {path}: {first_line(error)}. Free some space, or choose another folder."
        ) from None


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial(path).open("w", encoding="utf-8") as file:
            file.writelines(lines)
        _flush(partial(path))
        partial(path).replace(path)


def publish(folder: Path, keep_old_as: Path | None = None) -> None:
    """Move the finished `partial(folder)` into place."""
    for path in [*partial(folder).rglob("*"), partial(folder)]:
        _flush(path)
    old = partial(folder.with_name(f"old-{folder.name}"))
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(keep_old_as or old)
    partial(folder).rename(folder)
    _flush(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def new_folder(folder: Path, keep_old_as: Path | None = None) -> Iterator[Path]:
    """Fill the folder that this yields, and it replaces `folder`."""
    shutil.rmtree(partial(folder), ignore_errors=True)
    try:
        with writing(folder):
            partial(folder).mkdir(parents=True)
            yield partial(folder)
            publish(folder, keep_old_as)
    finally:
        shutil.rmtree(partial(folder), ignore_errors=True)


def delete(folder: Path) -> None:
    """Renamed first, so that no half-deleted folder keeps its name."""
    shutil.rmtree(folder.rename(partial(folder)))
