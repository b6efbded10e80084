"""Reads the rows of one file, with every value exactly as it was written.

Parquet and Arrow go through pyarrow. CSV and JSON do not: its type inference, which `datasets`
shares, would turn 007 into 7 and 18 into 18.0, and refuse a column of both numbers and text.
"""

import bz2
import codecs
import csv
import gzip
import hashlib
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow
import pyarrow.parquet

from picoverl.errors import ConfigError, first_line
from picoverl.prompts.rows import MAX_DEPTH, Row

Rows = Iterator[tuple[int, Any]]  # each row with its number, which in a text file is its line's

MAX_ROW_CHARACTERS = 64 * 2**20
CHUNK = 2**20  # characters read at once
BATCH_ROWS = 16  # so that the largest rows stay under the 2 GiB of text that an Arrow array holds
HEADER_LINES = 50  # a CSV file's header is looked for in this many lines
DELIMITERS = ",\t;|"
BYTE_ORDER_MARK = "\ufeff"  # files that were concatenated have one in the middle

ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*ARROW_SUFFIXES, *JSON_SUFFIXES, ".csv", ".tsv")
_READ_ERRORS = (
    pyarrow.ArrowException, OSError, UnicodeError, EOFError,
    lzma.LZMAError, zlib.error, zipfile.BadZipFile,
)  # fmt: skip


def read(key: str, path: Path, header_words: Collection[str], encoding: str | None = None) -> Rows:
    """Yield the file's rows. `key` is the setting that names it, for error messages."""
    try:
        if kind_of(path) in ARROW_SUFFIXES:
            yield from enumerate(_arrow_rows(path), start=1)
        else:
            yield from _text_rows(path, header_words, encoding)
    except _READ_ERRORS as error:
        raise ConfigError(f"{key}: cannot read {path}: {first_line(error)}") from None


def kind_of(path: Path) -> str | None:
    """Return the suffix that names the file's format, or None if the format is unknown."""
    suffix = uncompressed(path).suffix.lower()
    return suffix if suffix in SUFFIXES else None


# Compression


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise OSError(f"it holds {len(names)} files. Unpack it.")
        return archive.open(names[0])


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": lambda path: io.BufferedReader(pyarrow.input_stream(path, compression="zstd")),
}


def uncompressed(path: Path) -> Path:
    """Return the path without the suffix of its compression, if it has one."""
    if path.suffix.lower() in COMPRESSIONS:
        return path.with_suffix("")
    return path


def has_same_content(first: Path, second: Path) -> bool:
    """Return whether two files hold the same bytes, once they are unpacked."""
    digests = set()
    try:
        for path in (first, second):
            with _open_bytes(path) as file:
                digests.add(hashlib.file_digest(file, "sha256").digest())
    except _READ_ERRORS:
        return False
    return len(digests) == 1


def _open_bytes(path: Path) -> Any:
    if open_compressed := COMPRESSIONS.get(path.suffix.lower()):
        return open_compressed(path)
    return path.open("rb")


# Parquet and Arrow


def _arrow_rows(path: Path) -> Iterator[Row]:
    json_columns = None  # `datasets` stores values of mixed types as JSON in these
    for batch in _arrow_batches(path):
        if json_columns is None:
            fields = [field for field in batch.schema if "arrow.json" in str(field.type)]
            json_columns = datasets.Features.from_arrow_schema(pyarrow.schema(fields))
        for start in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
                if json_columns:
                    row |= json_columns.decode_example({name: row[name] for name in json_columns})
                yield row


def _arrow_batches(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        magic = file.read(6)
    # pandas compresses inside a Parquet file, even one with a name like x.parquet.gz.
    is_bare_parquet = magic.startswith(b"PAR1")
    with path.open("rb") if is_bare_parquet else _open_bytes(path) as file:
        if kind_of(path) == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from table.iter_batches(BATCH_ROWS, use_threads=False)
        elif magic == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)


# Text


def _text_rows(path: Path, header_words: Collection[str], encoding: str | None) -> Rows:
    with _open_bytes(path) as file:
        detected = json.detect_encoding(file.read(4))
    if detected != "utf-8" or not encoding:  # a byte-order mark or UTF-16 leaves no doubt
        encoding = detected
    elif not codecs.lookup(encoding).name.startswith("utf-8") and _is_utf8_beyond_ascii(path):
        raise ConfigError(
            f"{path} is valid UTF-8, which data.encoding={encoding} would garble. Save all the "
            "text files as UTF-8 and drop the setting, or give this one a byte-order mark."
        )
    try:
        if kind_of(path) in JSON_SUFFIXES:
            yield from _json_rows(path, encoding)
        else:
            yield from _csv_rows(path, encoding, header_words)
    except UnicodeDecodeError:
        name = encoding.upper().removesuffix("-SIG")
        raise ConfigError(
            f"{path}, row {_undecodable_line(path, encoding)}: this is not {name}. Save the file "
            "as UTF-8, or set data.encoding to its encoding. Excel's CSV files have the system's: "
            "cp1252 in Western Europe and the Americas, cp1250 in Central Europe, and so on."
        ) from None


def _is_utf8_beyond_ascii(path: Path) -> bool:
    is_ascii = True
    try:
        with _open_text(path, "utf-8") as file:
            while text := file.read(CHUNK):
                is_ascii &= text.isascii()
    except UnicodeDecodeError:
        return False
    return not is_ascii


def _undecodable_line(path: Path, encoding: str) -> int:
    """Return the number of the first line that is not valid in this encoding."""
    decoder = codecs.getincrementaldecoder(encoding)()
    number = 1
    with _open_bytes(path) as file, suppress(UnicodeDecodeError):
        while line := file.readline(CHUNK):
            number += decoder.decode(line).count("\n")
    return number


def _open_text(path: Path, encoding: str) -> TextIO:
    return io.TextIOWrapper(_open_bytes(path), encoding, newline="")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    number = 1
    while line := file.readline(MAX_ROW_CHARACTERS):
        if len(line) == MAX_ROW_CHARACTERS:
            raise ConfigError(
                f"{path}, row {number}: the line has over {MAX_ROW_CHARACTERS} characters. "
                "Write one row per line."
            )
        yield line
        number += 1


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} occurs twice")
    return mapping


# JSON

_DECODER = json.JSONDecoder(object_pairs_hook=_dict_without_repeats)
_BETWEEN_ITEMS = re.compile(r"[\s,\[\]]*")


def _json_rows(path: Path, encoding: str) -> Rows:
    """Read JSON Lines or an array. The content decides, as people use both suffixes for both."""
    with _open_text(path, encoding) as file:
        is_array_or_indented = re.match(r"\s*(\[|\{\s*\n)", file.read(2**16))
    with _open_text(path, encoding) as file:
        if is_array_or_indented:
            yield from enumerate(_json_items(file, path), start=1)
            return
        for number, line in enumerate(_lines(file, path), start=1):
            if text := line.strip().removeprefix(BYTE_ORDER_MARK):
                try:
                    yield number, _DECODER.decode(text)
                except (ValueError, RecursionError) as error:
                    raise _invalid_json(error, path, number) from None


def _json_items(file: TextIO, path: Path) -> Iterator[Any]:
    """Yield the items of an array, or of several as `datasets` writes them, in bounded memory."""
    text = ""  # a window onto the file
    line = 1  # the line on which that window starts
    position = 0
    open_arrays = 0
    while True:
        gap = _BETWEEN_ITEMS.match(text, position)
        assert gap
        position = gap.end()
        open_arrays += gap[0].count("[") - gap[0].count("]")
        try:
            item, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:  # the item may only be cut off by the window's end
            pending = text[position:]
            if len(pending) > MAX_ROW_CHARACTERS:
                raise _invalid_json(error, path, line) from None
            more = file.read(max(len(pending), CHUNK))
            if not more and (pending or open_arrays):
                raise _invalid_json(error, path, line) from None
            if not more:
                return
            line += text.count("\n", 0, position)
            text = pending + more
            position = 0
        except (ValueError, RecursionError) as error:
            raise _invalid_json(error, path, line + text.count("\n", 0, position)) from None
        else:
            yield item


def _invalid_json(error: Exception, path: Path, line: int) -> ConfigError:
    """Return the error to raise for the JSON text that starts on this line."""
    problem = str(error)
    if isinstance(error, json.JSONDecodeError):
        line += error.lineno - 1
        problem = f"{error.msg} at character {error.colno}"
    elif isinstance(error, RecursionError):
        problem = f"nested more than {MAX_DEPTH} levels deep"
    return ConfigError(f"{path}, row {line}: not valid JSON: {problem}. Fix that line.")


# CSV


def _csv_rows(path: Path, encoding: str, header_words: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open_text(path, encoding) as file:
        lines = _lines(file, path)
        first_lines = list(itertools.islice(lines, HEADER_LINES))
        if not first_lines:
            return
        skipped, delimiter = _find_header(first_lines, header_words)
        reader = csv.reader(
            itertools.chain(first_lines[skipped:], lines),
            delimiter=delimiter,
            strict=True,
            # Spaces belong to a cell, unless the header shows that the writer pads with them.
            skipinitialspace=f"{delimiter} " in first_lines[skipped],
        )
        number = skipped + 1  # the line on which the next row starts; a cell may span lines
        try:
            header = [name.strip() for name in next(reader, [])]
            _dict_without_repeats([(name, None) for name in header if name])
            number += reader.line_num
            for cells in reader:
                if any(map(str.strip, cells)) and not _repeats_header(cells, header):
                    yield number, _csv_row(cells, header, delimiter)
                number = skipped + reader.line_num + 1
        except UnicodeError:  # it is a ValueError too, but the caller reports it
            raise
        except (csv.Error, ValueError) as error:
            raise ConfigError(f"{path}, row {number}: {error}. Fix that row.") from None


def _find_header(lines: list[str], header_words: Collection[str]) -> tuple[int, str]:
    """Return the header's index and the delimiter. Spreadsheets put titles and `sep=;` above it."""
    wanted = set(map(str.lower, header_words))
    candidates = []
    for index, line in enumerate(lines):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            names = {cell.strip(' "\t\r\n').lower() for cell in line.split(delimiter)} - {""}
            if wanted & names:
                may_be_title = len(names) == 1
                candidates.append((may_be_title, index, delimiter))
                break
    if not candidates:  # the missing column is reported later, as for any other format
        return 0, max(DELIMITERS, key=lines[0].count)
    _, index, delimiter = min(candidates)
    return index, delimiter


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Return whether this is the header again, as in files that were concatenated."""
    return [cell.strip().lstrip(BYTE_ORDER_MARK) for cell in cells] == header


def _csv_row(cells: list[str], header: list[str], delimiter: str) -> Row:
    if len(cells) < len(header) - header.count(""):
        raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
    if any(map(str.strip, cells[len(header) :])):
        raise ValueError(f"it has more cells than the header. Quote each {delimiter!r}")
    return {name: _csv_value(cell) for name, cell in zip(header, cells, strict=False) if name}


def _csv_value(cell: str) -> Any:
    """Return the text as typed, unless it is a JSON object or a list of them, as messages are."""
    if re.match(r' *\[?\s*\{\s*"', cell):
        with suppress(ValueError, RecursionError):
            return _DECODER.decode(cell)
    if not cell.strip(" "):
        return None
    return cell.replace("\r\n", "\n")
