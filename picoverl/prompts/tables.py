"""Finds the tables that a setting names: files, folders, globs, hub data sets or built-in tasks."""

import functools
import glob
import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from picoverl import user_code
from picoverl.errors import ConfigError, did_you_mean, first_line, notice
from picoverl.prompts import formats
from picoverl.prompts.formats import Rows
from picoverl.prompts.rows import Row, plain, writing_cache
from picoverl.prompts.tasks import TASKS

HUB_CONFIGS = {"openai/gsm8k": "main"}  # for data sets that have no default config
SPLIT_NAMES = {"train": ["train"], "val": ["validation", "test", "val"]}  # the first found is used
NAMES_SHOWN = 20  # in a message that lists files
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")  # they hold rows, and cannot be read

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")  # name:config:split
_PANDAS_INDEX = ("__index_level_0__", "Unnamed: 0")
_NOT_DATA = re.compile(r"[.~].*|_SUCCESS|(README|LICENSE).*|dataset_infos?\.json")


@dataclass(frozen=True)
class Table:
    """A source of rows, which can be read any number of times."""

    name: str
    fingerprint: str  # changes whenever the rows do
    read: Callable[[], Rows]

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each row's number and its plain values. Empty rows are skipped, with a warning."""
        empty = []
        for number, row in self.read():
            try:
                if not isinstance(row, dict):
                    raise ValueError("a row must be an object with named columns")
                values = plain(row)
            except ValueError as error:
                raise ConfigError(f"{self.name}, row {number}: {error}.") from None
            if _is_empty(values):
                empty.append(number)
            else:
                yield number, values
        if empty:
            notice(f"warning: {self.name} has {len(empty)} empty rows, from row {empty[0]} on.")


def _is_empty(row: Row) -> bool:
    return all(value in ("", {}) or name in _PANDAS_INDEX for name, value in row.items())


def find(
    key: str,
    source: str,
    split: str,
    header_words: Collection[str],
    held_out: Collection[str] = (),
    encoding: str | None = None,
) -> list[Table]:
    """Return the tables that `source`, one entry of the setting `key`, names.

    `split` is "train" or "val". A CSV file's header is its first line with one of `header_words`
    as a column. A folder or a glob leaves out the files that the `held_out` entries name.
    """
    if source in user_code.IN_MEMORY:
        return [in_memory(key, user_code.IN_MEMORY[source])]
    if source.startswith("builtin:"):
        if source not in TASKS:
            raise ConfigError(f"{key}: there is no {source}. Choose from: {', '.join(TASKS)}.")
        return [in_memory(source, TASKS[source](split))]

    path = Path(source).expanduser()
    found, ignored = _expand(path)
    if unread := _unread_data(ignored, held_out):
        raise ConfigError(
            f"{key}: {source} also holds {_names(unread)}, whose rows would be left out. Name the "
            "files to read, as in FOLDER/*.jsonl or FOLDER/**/*.jsonl; save a spreadsheet as CSV."
        )
    if ignored:
        notice(f"note: {key}: {source} also holds {_names(ignored)}, which it leaves out.")
    if found and found != [path]:  # a file that is named outright is never held out
        found = _without_held_out(found, held_out, f"{key}: {source}")
    if found:
        return [_local_table(key, file, split, header_words, encoding) for file in found]

    hub_id = _HUB_ID.fullmatch(source)
    if hub_id and not formats.kind_of(path) and not path.parent.exists():
        return [_hub_table(key, hub_id, split)]
    hint = did_you_mean(str(path), map(str, set(path.parent.glob("*")) - {path}))
    raise ConfigError(f"{key}: there is no data file at {source}.{hint or ' Check the path.'}")


def in_memory(name: str, rows: Any) -> Table:
    """Return a table for any object that has a length and gives rows by index."""

    def read() -> Rows:
        for index in range(len(rows)):
            yield index + 1, rows[index]

    digest = hashlib.sha256()
    for _, row in Table(name, "", read).rows():
        digest.update(json.dumps(row).encode())
    return Table(name, digest.hexdigest(), read)


# Local files


def _expand(path: Path) -> tuple[list[Path], list[Path]]:
    """Return what to read of a file, a folder or a glob, and what is ignored but may be data."""
    if path.is_file() or _is_saved_dataset(path):
        return [path], []
    is_glob = not path.is_dir()
    matches = glob.glob(str(path), recursive=True) if is_glob else path.iterdir()
    entries = {entry for entry in map(Path, matches) if not _NOT_DATA.fullmatch(entry.name)}

    found = set()
    folders: set[Path] = set()  # those that hold a file that is read
    for entry in entries:
        unpacked = formats.uncompressed(entry)
        is_copy = unpacked != entry and unpacked in entries  # x.jsonl.gz beside x.jsonl
        if entry.is_file() and formats.kind_of(entry) and not _is_metadata(entry) and not is_copy:
            found.add(entry)
            folders.update(entry.parents)
    if is_glob:
        found.update(filter(_is_saved_dataset, entries - folders))
    return sorted(found), sorted(entries - found - folders)


def _unread_data(ignored: list[Path], held_out: Collection[str]) -> list[Path]:
    """Return the entries with rows that would be neither read nor validated on."""
    validation_files = _files_of(held_out)

    def has_rows(entry: Path) -> bool:
        unpacked = formats.uncompressed(entry)
        is_table = formats.kind_of(entry) or unpacked.suffix.lower() in SPREADSHEET_SUFFIXES
        if not (is_table or entry.is_dir()) or _NOT_DATA.fullmatch(entry.name):
            return False
        if _is_metadata(entry) or unpacked.resolve() in validation_files:
            return False
        if entry.is_dir():
            return any(map(has_rows, entry.glob("*")))
        return unpacked == entry or not formats.has_same_content(entry, unpacked)

    return list(filter(has_rows, ignored))


def _files_of(sources: Collection[str]) -> set[Path]:
    """Return the files that these entries name, by their real paths without compression."""
    found = set()
    for source in sources:
        for file in _expand(Path(source).expanduser())[0]:
            found.add(formats.uncompressed(file).resolve())
    return found


def _is_saved_dataset(folder: Path) -> bool:
    """Return whether `datasets` wrote this folder, with `save_to_disk`."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def _is_metadata(file: Path) -> bool:
    return file.suffix == ".json" and _is_saved_dataset(file.parent)


def _without_held_out(found: list[Path], held_out: Collection[str], where: str) -> list[Path]:
    """Remove the validation files from the files of a folder or a glob."""
    validation_files = _files_of(held_out)
    kept, removed = [], []
    for file in found:
        if formats.uncompressed(file).resolve() in validation_files:
            removed.append(file)
        else:
            kept.append(file)
    if not kept:  # then the overlap must be deliberate
        notice(f"warning: {where} is all in data.val_files too, so it is validated on as well.")
        return found
    if removed:
        notice(f"note: {where} leaves out {_names(removed)}, which data.val_files names.")
    return kept


def _names(paths: list[Path]) -> str:
    names = ", ".join(path.name for path in paths[:NAMES_SHOWN])
    if len(paths) > NAMES_SHOWN:
        names += f" and {len(paths) - NAMES_SHOWN} more"
    return names


def _local_table(
    key: str, path: Path, split: str, header_words: Collection[str], encoding: str | None
) -> Table:
    """Return the table in one file, or in a folder that `save_to_disk` wrote."""
    if not (path.is_dir() or formats.kind_of(path)):
        raise ConfigError(
            f"{key}: {path} is of no known kind. Use {', '.join(formats.SUFFIXES)}, "
            f"also with {', '.join(formats.COMPRESSIONS)}."
        )
    digest = hashlib.sha256((encoding or "").encode())
    try:
        files = _saved_files(key, path, split) if path.is_dir() else [path]
        for file in files:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        raise ConfigError(f"{key}: cannot read {path}: {first_line(error)}.") from None

    def read() -> Rows:
        rows_before = 0  # the numbers run on through the shards of a saved data set
        for file in files:
            number = 0
            for number, row in formats.read(key, file, header_words, encoding):
                yield rows_before + number, row
            rows_before += number

    return Table(str(path), digest.hexdigest(), read)


def _saved_files(key: str, folder: Path, split: str) -> list[Path]:
    """Return the Arrow files of a folder that `save_to_disk` wrote."""
    saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    if isinstance(saved, datasets.DatasetDict):
        names = [name for name in SPLIT_NAMES[split] if name in saved]
        if not names:
            raise ConfigError(f"{key}: {folder} has the splits {list(saved)}. Name a subfolder.")
        saved = saved[names[0]]
    return [Path(shard["filename"]) for shard in saved.cache_files]


# The hub


def _hub_table(key: str, hub_id: re.Match[str], split: str) -> Table:
    name, config, chosen_split = hub_id.groups()
    with writing_cache():  # otherwise that would be reported as the hub's failure
        Path(datasets.config.HF_DATASETS_CACHE).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=datasets.config.HF_DATASETS_CACHE).close()
    try:
        splits = datasets.load_dataset(name, config or HUB_CONFIGS.get(name))
    except Exception as error:  # the hub's clients raise a dozen unrelated types
        raise ConfigError(
            f"{key}: {hub_id[0]} is not a local file, and cannot be loaded as a hub data set "
            f"({first_line(error)}). Name local files, or write name:config:split."
        ) from None
    candidates = [chosen_split] if chosen_split else SPLIT_NAMES[split]
    for candidate in candidates:
        if candidate in splits:
            rows = splits[candidate]
            read = functools.partial(_hub_rows, rows)
            return Table(f"{name} ({candidate})", rows._fingerprint, read)
    raise ConfigError(f"{key}: {name} has the splits {list(splits)}. Write {name}::SPLIT.")


def _hub_rows(rows: datasets.Dataset) -> Rows:
    """Yield the rows, with any media as the bytes of their files, and not decoded."""
    if not re.search(r"(Image|Video|Audio)\(", repr(rows.features)):
        yield from enumerate(rows, start=1)
        return
    number = 0
    for batch in rows.with_format("arrow").iter(formats.BATCH_ROWS):
        for row in batch.to_pylist():
            number += 1
            yield number, row
