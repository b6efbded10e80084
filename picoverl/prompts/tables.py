"""Finds data files and reads their rows as plain Python values, exactly as they were written.

Text formats are not left to Arrow's type inference, which would turn 007 into 7 and 18 into 18.0.
"""

import csv
import glob
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow
import pyarrow.parquet

from picoverl.errors import ConfigError, did_you_mean, first_line, notice
from picoverl.prompts.tasks import TASKS

MAX_DEPTH = 32
MAX_ROW_CHARACTERS = 64 * 2**20
MAX_JSON_BYTES = 2**30  # a .json file is read whole
HUB_CONFIGS = {"openai/gsm8k": "main"}

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")

Rows = Iterator[tuple[int, Any]]  # each with its number: in a text file, that of its line


@dataclass(frozen=True)
class Table:
    name: str
    fingerprint: str  # of its content
    read: Callable[[], Rows]

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, row in self.read():
            try:
                if not isinstance(row, dict):
                    raise ValueError("a row must be an object with named columns")
                yield number, _plain(row, depth=0)
            except ValueError as error:
                raise ConfigError(f"{self.name}, row {number}: {error}.") from None


def in_memory(name: str, rows: Any) -> Table:
    """Anything with a length that gives rows by index."""

    def read() -> Rows:
        return ((index + 1, rows[index]) for index in range(len(rows)))

    digest = hashlib.sha256()
    for _, row in Table(name, "", read).rows():
        digest.update(json.dumps(row).encode())
    return Table(name, digest.hexdigest(), read)


def find(key: str, source: str, split: str, header_words: Collection[str]) -> list[Table]:
    """The tables that one entry of the setting `key` names. `split` is "train" or "val".

    A CSV file's header is its first line with one of `header_words` as a column.
    """
    if source.startswith("builtin:"):
        if source not in TASKS:
            raise ConfigError(f"{key}: there is no {source}. Choose from: {', '.join(TASKS)}.")
        return [in_memory(source, TASKS[source](split))]
    path = Path(source).expanduser()
    if path.is_file():
        files = [path]
    else:
        matches = path.iterdir() if path.is_dir() else glob.glob(str(path), recursive=True)
        files = sorted(file for file in map(Path, matches) if _is_data_file(file))
    if files:
        return [_file_table(key, file, header_words) for file in files]
    hub_id = _HUB_ID.fullmatch(source)
    if hub_id and path.suffix.lower() not in _SUFFIXES and not path.parent.exists():
        return [_hub_table(key, hub_id, split)]
    hint = did_you_mean(str(path), map(str, path.parent.glob("*"))) or " Check the path."
    raise ConfigError(f"{key}: there is no data file at {source}.{hint}")


def _is_data_file(file: Path) -> bool:
    return file.is_file() and file.suffix.lower() in _SUFFIXES and file.name[0] not in ".~"


def _hub_table(key: str, hub_id: re.Match[str], split: str) -> Table:
    name, config, chosen_split = hub_id.groups()
    try:
        splits = datasets.load_dataset(name, config or HUB_CONFIGS.get(name))
    except Exception as error:  # the hub's clients raise a dozen unrelated kinds
        raise ConfigError(
            f"{key}: {hub_id[0]} is no local file, and cannot be loaded as a hub data set "
            f"({first_line(error)}). Name local files, or write name:config:split."
        ) from None
    usual = ["train"] if split == "train" else ["validation", "test"]
    for each in [chosen_split] if chosen_split else usual:
        if each in splits:
            rows = splits[each]
            return Table(f"{name} ({each})", rows._fingerprint, lambda: enumerate(rows, start=1))  # noqa: B023
    raise ConfigError(f"{key}: {name} has the splits {list(splits)}. Write {name}::SPLIT.")


def _file_table(key: str, path: Path, header_words: Collection[str]) -> Table:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ConfigError(f"{key}: {path} is of no known kind. Use {', '.join(_SUFFIXES)}.")

    def read() -> Rows:
        try:
            if suffix == ".parquet":
                batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
                yield from enumerate((row for b in batches for row in b.to_pylist()), start=1)
            elif suffix in (".csv", ".tsv"):
                yield from _csv_rows(path, header_words)
            else:
                yield from _json_rows(path)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise ConfigError(f"{key}: cannot read {path}: {first_line(error)}") from None

    try:
        with path.open("rb") as file:
            return Table(str(path), hashlib.file_digest(file, "sha256").hexdigest(), read)
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {path}: {error.strerror}.") from None


def _plain(value: Any, depth: int) -> Any:
    """Nulls in mappings are dropped: Parquet adds one for every key that another row has."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it")
    if isinstance(value, dict):
        return {str(k): _plain(each, depth + 1) for k, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_plain(each, depth + 1) for each in value]
    if hasattr(value, "tolist"):  # NumPy
        return _plain(value.tolist(), depth + 1)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _open_text(path: Path) -> TextIO:
    """No guess from the content: charset detectors take odd but valid UTF-8 for something else."""
    with path.open("rb") as file:
        encoding: str = json.detect_encoding(file.read(4))  # UTF-8 or -16, with a mark or without
    try:
        with path.open(encoding=encoding) as text:
            while text.read(2**20):
                pass
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise
        notice(f"warning: {path} is not UTF-8. Reading it as Windows-1252, as Excel writes it.")
        encoding = "cp1252"
    return path.open(encoding=encoding, newline="")


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), start=1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise ConfigError(
                f"{file.name}, row {number}: the line has over {MAX_ROW_CHARACTERS} characters. "
                "Write one row a line."
            )
        yield line


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} occurs twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _decode(text: str, path: Path, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line, problem = line + error.lineno - 1, f"{error.msg} at character {error.colno}"
    except RecursionError:
        problem = f"nested more than {MAX_DEPTH} levels deep"
    except ValueError as error:
        problem = str(error)
    raise ConfigError(f"{path}, row {line}: not valid JSON: {problem}. Fix that line.")


def _json_rows(path: Path) -> Rows:
    """One object a line or one array, whichever the file holds: both go by both suffixes."""
    with _open_text(path) as file:
        start = file.read(2**16).lstrip()
        file.seek(0)
        if start.startswith("[") or re.match(r"\{\s*\n", start):
            if path.stat().st_size > MAX_JSON_BYTES:
                raise ConfigError(f"{path} is over 1 GiB. Save it as JSON Lines or Parquet.")
            document = _decode(file.read(), path, line=1)
            yield from enumerate(document if isinstance(document, list) else [document], start=1)
            return
        for number, line in enumerate(_lines(file), start=1):
            if text := line.strip().removeprefix("\ufeff"):  # joined files keep their marks
                yield number, _decode(text, path, number)


def _csv_rows(path: Path, header_words: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open_text(path) as file:
        skipped, delimiter = _find_header(list(itertools.islice(_lines(file), 50)), header_words)
        file.seek(0)
        lines = itertools.islice(_lines(file), skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        number = skipped + 1
        try:
            header = [name.strip() for name in next(reader, [])]
            _unique_keys([(name, None) for name in header if name])
            number += reader.line_num
            for cells in reader:
                if len(cells) < len(header) - header.count("") and any(cells):
                    raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
                if any(cell for name, cell in itertools.zip_longest(header, cells) if name is None):
                    raise ValueError(f"it has more cells than the header. Quote each {delimiter!r}")
                if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                    yield number, {n: _cell(c) for n, c in zip(header, cells, strict=False) if n}
                number = skipped + reader.line_num + 1
        except (csv.Error, ValueError) as error:
            raise ConfigError(f"{path}, row {number}: {error}. Fix that row.") from None


def _find_header(lines: list[str], header_words: Collection[str]) -> tuple[int, str]:
    """The header's index and delimiter. Spreadsheets put titles and `sep=;` above it."""
    wanted = {word.lower() for word in header_words}
    for index, line in enumerate(lines):
        for delimiter in sorted(",\t;|", key=line.count, reverse=True):
            if wanted & {cell.strip(' "\t\r\n').lower() for cell in line.split(delimiter)}:
                return index, delimiter
    # The missing column is reported later, as for any other file.
    return 0, max(",\t;|", key="".join(lines[:1]).count)


def _cell(text: str) -> Any:
    """Text as typed, unless it is a JSON object or a list of them, as messages are."""
    if re.match(r'\[?\s*\{\s*"', text):
        try:
            return _DECODER.decode(text)
        except (ValueError, RecursionError):
            pass
    return text.replace("\r\n", "\n") or None
