"""Finds the tables that a setting names, and gives their rows as plain Python values."""

import functools
import glob
import hashlib
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from picoverl import user_code
from picoverl.errors import ConfigError, did_you_mean, first_line, notice
from picoverl.prompts import formats
from picoverl.prompts.formats import MAX_DEPTH, Rows
from picoverl.prompts.tasks import TASKS

HUB_CONFIGS = {"openai/gsm8k": "main"}

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
_PANDAS_INDEX = ("__index_level_0__", "Unnamed: 0")
_NO_DATA = re.compile(r"[.~].*|_SUCCESS|(README|LICENSE).*|dataset_infos?\.json")


@dataclass(frozen=True)
class Table:
    name: str
    fingerprint: str  # of its content
    read: Callable[[], Rows]

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        empty = []
        for number, row in self.read():
            try:
                if not isinstance(row, dict):
                    raise ValueError("a row must be an object with named columns")
                values = plain(row)
            except ValueError as error:
                raise ConfigError(f"{self.name}, row {number}: {error}.") from None
            if any(x not in ("", {}) for name, x in values.items() if name not in _PANDAS_INDEX):
                yield number, values
            else:
                empty.append(number)
        if empty:
            notice(f"warning: {self.name} has {len(empty)} empty rows, from row {empty[0]} on.")


def in_memory(name: str, rows: Any) -> Table:
    """Anything with a length that gives rows by index."""

    def read() -> Rows:
        return ((index + 1, rows[index]) for index in range(len(rows)))

    digest = hashlib.sha256()
    for _, row in Table(name, "", read).rows():
        digest.update(json.dumps(row).encode())
    return Table(name, digest.hexdigest(), read)


def find(
    key: str,
    source: str,
    split: str,
    header_words: Collection[str],
    held_out: Collection[str] = (),
    encoding: str | None = None,
) -> list[Table]:
    """The tables that one entry of the setting `key` names. `split` is "train" or "val".

    A CSV file's header is its first line with one of `header_words` as a column. A folder or a
    pattern leaves out the files of the `held_out` entries.
    """
    if source in user_code.IN_MEMORY:
        return [in_memory(key, user_code.IN_MEMORY[source])]
    if source.startswith("builtin:"):
        if source not in TASKS:
            raise ConfigError(f"{key}: there is no {source}. Choose from: {', '.join(TASKS)}.")
        return [in_memory(source, TASKS[source](split))]
    path = Path(source).expanduser()
    if path.is_file() or _is_saved(path):
        return [_local_table(key, path, split, header_words)]
    found, others = _contents(path)
    if others:
        notice(f"warning: {key}: {source} also holds {_names(others)}, which it leaves out.")
    if found:
        found = _without(held_out, found, f"{key}: {source}")
        return [_local_table(key, each, split, header_words) for each in found]
    hub_id = _HUB_ID.fullmatch(source)
    if hub_id and not formats.kind_of(path) and not path.parent.exists():
        return [_hub_table(key, hub_id, split)]
    hint = did_you_mean(str(path), map(str, set(path.parent.glob("*")) - {path}))
    raise ConfigError(f"{key}: there is no data file at {source}.{hint or ' Check the path.'}")


def _is_saved(folder: Path) -> bool:
    """By `save_to_disk`."""
    has_rows = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_rows or (folder / "dataset_dict.json").is_file()


def _contents(path: Path) -> tuple[list[Path], list[Path]]:
    """What is read of a folder or a pattern, and what else there is that may be data."""
    if path.is_file() or _is_saved(path):
        return [path], []
    matches = path.iterdir() if path.is_dir() else glob.glob(str(path), recursive=True)
    entries = {each for each in map(Path, matches) if not _NO_DATA.fullmatch(each.name)}
    found = set()
    for each in entries:
        is_part = _is_saved(each.parent) and each.suffix == ".json"  # it describes the rows
        # Of x.jsonl and x.jsonl.gz, one is a copy of the other.
        is_copy = each != formats.uncompressed(each) in entries
        if each.is_file() and formats.kind_of(each) and not (is_part or is_copy):
            found.add(each)
    folders = {folder for each in found for folder in each.parents}
    found |= {each for each in entries - folders if _is_saved(each) and not path.is_dir()}
    return sorted(found), sorted(entries - found - folders)


def _without(held_out: Collection[str], found: list[Path], where: str) -> list[Path]:
    named = (each for source in held_out for each in _contents(Path(source).expanduser())[0])
    taken = {formats.uncompressed(each).resolve() for each in named}
    shared = [each for each in found if formats.uncompressed(each).resolve() in taken]
    if shared == found:  # so it is meant
        notice(f"warning: {where} is all in data.val_files too, so it is validated on as well.")
        return found
    if shared:
        notice(f"warning: {where} leaves out {_names(shared)}, which data.val_files names.")
    return [each for each in found if each not in shared]


def _names(paths: list[Path]) -> str:
    more = f" and {len(paths) - 20} more" if len(paths) > 20 else ""
    return ", ".join(each.name for each in paths[:20]) + more


def _usual_splits(split: str) -> list[str]:
    return ["train"] if split == "train" else ["validation", "test", "val"]


def _hub_table(key: str, hub_id: re.Match[str], split: str) -> Table:
    name, config, chosen_split = hub_id.groups()
    try:
        splits = datasets.load_dataset(name, config or HUB_CONFIGS.get(name))
    except Exception as error:  # the hub's clients raise a dozen unrelated kinds
        raise ConfigError(
            f"{key}: {hub_id[0]} is no local file, and cannot be loaded as a hub data set "
            f"({first_line(error)}). Name local files, or write name:config:split."
        ) from None
    for each in [chosen_split] if chosen_split else _usual_splits(split):
        if each in splits:
            read = functools.partial(_undecoded, splits[each])
            return Table(f"{name} ({each})", splits[each]._fingerprint, read)
    raise ConfigError(f"{key}: {name} has the splits {list(splits)}. Write {name}::SPLIT.")


def _undecoded(rows: datasets.Dataset) -> Rows:
    """Media stay the bytes of their files."""
    if not re.search(r"(Image|Video|Audio)\(", repr(rows.features)):
        return enumerate(rows, start=1)
    tables = rows.with_format("arrow").iter(16)
    return enumerate((row for table in tables for row in table.to_pylist()), start=1)


def _local_table(key: str, path: Path, split: str, header_words: Collection[str]) -> Table:
    if not (path.is_dir() or formats.kind_of(path)):
        raise ConfigError(
            f"{key}: {path} is of no known kind. Use {', '.join(formats.SUFFIXES)}, "
            f"also with {', '.join(formats.COMPRESSIONS)}."
        )
    digest = hashlib.sha256()
    try:
        files = _saved_files(key, path, split) if path.is_dir() else [path]
        for file in files:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise ConfigError(f"{key}: cannot read {path}: {first_line(error)}.") from None

    def read() -> Rows:
        rows = (row for file in files for row in formats.read(key, file, header_words))
        return enumerate((row for _, row in rows), start=1) if path.is_dir() else rows

    return Table(str(path), digest.hexdigest(), read)


def _saved_files(key: str, folder: Path, split: str) -> list[Path]:
    saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    if isinstance(saved, datasets.DatasetDict):
        if not (names := [name for name in _usual_splits(split) if name in saved]):
            raise ConfigError(f"{key}: {folder} has the splits {list(saved)}. Name a subfolder.")
        saved = saved[names[0]]
    return [Path(each["filename"]) for each in saved.cache_files]


def plain(value: Any, depth: int = 0) -> Any:
    """Nulls in mappings are dropped: Parquet adds one for every key that another row has."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it")
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):
            value = value | {"bytes": store.keep(value["bytes"])}
        return {str(k): plain(each, depth + 1) for k, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [plain(each, depth + 1) for each in value]
    if hasattr(value, "tolist"):  # NumPy
        return plain(value.tolist(), depth + 1)
    if value is ...:
        raise ValueError("NumPy has shortened a list in it")
    if isinstance(value, bytes):  # text, if its writer did not mark it as such; or else a picture
        with suppress(UnicodeError):
            return value.decode()
        return store.keep(value)
    if hasattr(value, "getexif"):  # Pillow's
        from picoverl.extensions.media.decoders import as_shown

        try:
            as_shown(value).save(content := io.BytesIO(), "PNG", compress_level=1)
        except OSError as error:
            raise ValueError(f"a picture in it is damaged: {error}") from None
        return store.keep(content.getvalue())
    return value if value is None or isinstance(value, str | int | float) else str(value)
