"""One file to its rows, exactly as they were written.

Parquet and Arrow go through pyarrow. Text does not, since its type inference, which `datasets`
shares, would turn 007 into 7 and 18 into 18.0, and refuse a column of both numbers and text.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow
import pyarrow.parquet

from picoverl.errors import ConfigError, first_line, notice

MAX_DEPTH = 32
MAX_ROW_CHARACTERS = 64 * 2**20
CHUNK = 2**20  # characters read at once
BATCH_ROWS = 16  # so that the largest rows stay under the 2 GiB of text that an Arrow array holds

Rows = Iterator[tuple[int, Any]]  # each with its number: in a text file, that of its line

SUFFIXES = (".parquet", ".arrow", ".feather", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_UNREADABLE = (
    pyarrow.ArrowException, OSError, UnicodeError, EOFError,
    lzma.LZMAError, zlib.error, zipfile.BadZipFile,
)  # fmt: skip
# Signs that bytes are no Windows-1252: a common character in UTF-8, or a word in another script.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x9f][\x80-\xbf]|\xf0\x9f"
    rb"|(?:[\xc6-\xef][\x80-\xbf]{1,2}){2}|[\xc0-\xd6\xd8-\xff]{4}"
    rb"|(?=[\xa1-\xbf]{0,5}[\xc0-\xd6\xd8-\xff])[\xa1-\xff]{6}"
)


def _only_member(path: Path) -> Any:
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
    ".zip": _only_member,
    ".zst": lambda path: io.BufferedReader(pyarrow.input_stream(path, compression="zstd")),
}


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def kind_of(path: Path) -> str | None:
    suffix = uncompressed(path).suffix.lower()
    return suffix if suffix in SUFFIXES else None


def read(key: str, path: Path, header_words: Collection[str]) -> Rows:
    """`key` is the setting that names the file."""
    kind = kind_of(path)
    try:
        if kind in (".csv", ".tsv"):
            yield from _csv_rows(path, header_words)
        elif kind in (".jsonl", ".ndjson", ".json"):
            yield from _json_rows(path)
        else:
            yield from enumerate(_arrow_rows(_arrow_batches(path)), start=1)
    except _UNREADABLE as error:
        raise ConfigError(f"{key}: cannot read {path}: {first_line(error)}") from None


def _open(path: Path) -> Any:
    return COMPRESSIONS.get(path.suffix.lower(), lambda path: path.open("rb"))(path)


# Parquet and Arrow


def _arrow_batches(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        start = file.read(6)
    # pandas compresses inside the file, also under a name such as x.parquet.gz.
    with path.open("rb") if start.startswith(b"PAR1") else _open(path) as file:
        if kind_of(path) == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from table.iter_batches(BATCH_ROWS, use_threads=False)
        elif start == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)


def _arrow_rows(batches: Iterable[Any]) -> Iterator[Any]:
    coded = None  # the columns in which `datasets` has stored values of mixed types as JSON
    for batch in batches:
        if coded is None:
            fields = [field for field in batch.schema if "arrow.json" in str(field.type)]
            coded = datasets.Features.from_arrow_schema(pyarrow.schema(fields))
        for start in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
                yield row | coded.decode_example({n: row[n] for n in coded}) if coded else row


# Text


def _open_text(path: Path, encoding: str) -> TextIO:
    return io.TextIOWrapper(_open(path), encoding, newline="")


def _encoding(path: Path) -> str:
    with _open(path) as file:
        encoding: str = json.detect_encoding(file.read(4))  # UTF-8 or -16, with a mark or without
    if encoding == "utf-8" and not _is_utf8(path):
        notice(f"warning: {path} is not UTF-8. Reading it as Windows-1252, as Excel writes it.")
        return "cp1252"
    return encoding


def _is_utf8(path: Path) -> bool:
    """Or else it is Windows-1252. A library's guess refuses some such files and garbles others."""
    line, bad_line, is_western = 1, None, True
    with io.TextIOWrapper(_open(path), "utf-8", "surrogateescape") as file:
        for text in iter(lambda: file.read(CHUNK), ""):
            if not text.isascii():
                is_western &= not _NOT_WESTERN.search(text.encode(errors="surrogateescape"))
                if not bad_line and (stray := re.search("[\udc80-\udcff]", text)):
                    bad_line = line + text.count("\n", 0, stray.start())
            line += text.count("\n")
    if bad_line and not is_western:
        raise ConfigError(f"{path}, row {bad_line}: this is not UTF-8. Save the file as UTF-8.")
    return not bad_line


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), start=1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise ConfigError(
                f"{path}, row {number}: the line has over {MAX_ROW_CHARACTERS} characters. "
                "Write one row a line."
            )
        yield line


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} occurs twice")
    return mapping


_BETWEEN_ITEMS = re.compile(r"[\s,\[\]]*")
_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _not_json(error: Exception, path: Path, line: int) -> ConfigError:
    problem = str(error)
    if isinstance(error, json.JSONDecodeError):
        line, problem = line + error.lineno - 1, f"{error.msg} at character {error.colno}"
    if isinstance(error, RecursionError):
        problem = f"nested more than {MAX_DEPTH} levels deep"
    return ConfigError(f"{path}, row {line}: not valid JSON: {problem}. Fix that line.")


def _json_rows(path: Path) -> Rows:
    """One object a line or an array, whichever the file holds: both go by both suffixes."""
    encoding = _encoding(path)
    with _open_text(path, encoding) as file:
        is_array = re.match(r"\s*(\[|\{\s*\n)", file.read(2**16))
    with _open_text(path, encoding) as file:
        if is_array:
            yield from enumerate(_items(file, path), start=1)
            return
        for number, line in enumerate(_lines(file, path), start=1):
            if text := line.strip().removeprefix("\ufeff"):  # joined files keep their marks
                try:
                    yield number, _DECODER.decode(text)
                except (ValueError, RecursionError) as error:
                    raise _not_json(error, path, number) from None


def _items(file: TextIO, path: Path) -> Iterator[Any]:
    """Those of an array, or of several in a row as `datasets` writes them, one at a time."""
    text, start, line, open_arrays = "", 0, 1, 0
    while True:
        gap = _BETWEEN_ITEMS.match(text, start)
        assert gap
        start, open_arrays = gap.end(), open_arrays + gap[0].count("[") - gap[0].count("]")
        try:
            item, start = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:  # or it goes on in what is not yet read
            size = len(text) - start
            if size > MAX_ROW_CHARACTERS or not (more := file.read(max(size, CHUNK))):
                if size or open_arrays:
                    raise _not_json(error, path, line) from None
                return
            text, start, line = text[start:] + more, 0, line + text.count("\n", 0, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(error, path, line + text.count("\n", 0, start)) from None
        else:
            yield item


def _csv_rows(path: Path, header_words: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _open_text(path, _encoding(path)) as file:
        lines = _lines(file, path)
        first = list(itertools.islice(lines, 50))
        skipped, delimiter = _find_header(first, header_words)
        # Spaces belong to a cell, unless the header shows that the writer pads with them.
        is_padded = f"{delimiter} " in "".join(first[skipped : skipped + 1])
        reader = csv.reader(
            itertools.chain(first[skipped:], lines),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=is_padded,
        )
        number = skipped + 1
        try:
            header = [name.strip() for name in next(reader, [])]
            _unique_keys([(name, None) for name in header if name])
            number += reader.line_num
            for cells in reader:
                if any(map(str.strip, cells)):
                    _check_width(cells, header, delimiter)
                    if [cell.strip().lstrip("\ufeff") for cell in cells] != header:  # joined files
                        yield (
                            number,
                            {n: _cell(c) for n, c in zip(header, cells, strict=False) if n},
                        )
                number = skipped + reader.line_num + 1
        except UnicodeError:
            raise
        except (csv.Error, ValueError) as error:
            raise ConfigError(f"{path}, row {number}: {error}. Fix that row.") from None


def _check_width(cells: list[str], header: list[str], delimiter: str) -> None:
    if len(cells) < len(header) - header.count(""):
        raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
    if any(map(str.strip, cells[len(header) :])):
        raise ValueError(f"it has more cells than the header. Quote each {delimiter!r}")


def _find_header(lines: list[str], header_words: Collection[str]) -> tuple[int, str]:
    """The header's index and delimiter. Spreadsheets put titles and `sep=;` above it."""
    wanted, found = {word.lower() for word in header_words}, []
    for index, line in enumerate(lines):
        for delimiter in sorted(",\t;|", key=line.count, reverse=True):
            names = {cell.strip(' "\t\r\n').lower() for cell in line.split(delimiter)} - {""}
            if wanted & names:
                found.append((len(names) == 1, index, delimiter))  # one word may be a title
                break
    # A missing column is reported later, as for any other file.
    return min(found)[1:] if found else (0, max(",\t;|", key="".join(lines[:1]).count))


def _cell(text: str) -> Any:
    """Text as typed, unless it is a JSON object or a list of them, as messages are."""
    if re.match(r' *\[?\s*\{\s*"', text):
        try:
            return _DECODER.decode(text)
        except (ValueError, RecursionError):
            pass
    return text.replace("\r\n", "\n") if text.strip(" ") else None
