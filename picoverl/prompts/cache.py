"""Prompts, each tokenised once, in an Arrow table on disk that the ranks of a machine share."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets

from picoverl.errors import ConfigError
from picoverl.extensions.media import store
from picoverl.prompts import tables, tokens
from picoverl.extensions.media.rows import MediaRows

Row = dict[str, Any]
CHUNK_ROWS, CHUNK_CHARACTERS = 1000, 2**18  # tokenised at once, which takes 300 bytes a character
WRITTEN_ROWS = 32  # held until they are written, however large

# Columns of their own, for the checks that go through every row. The other fields, whatever a
# fork makes them, share one. As JSON, since Arrow would give all rows one type.
_AS_TEXT = ("origin", "data_source", "teacher_key")
_AS_JSON = ("ground_truth",)
_ABOUT = ("column_names", "last_role", "media")  # no fields
_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    length=datasets.Value("int32"),
    **{name: datasets.Value("large_string") for name in (*_AS_TEXT, *_AS_JSON, *_ABOUT, "others")},
)


class PromptCache:
    """`parse(row, settings)` gives a prompt's fields. `options` go to the chat template.

    The `ids` are the rendered `messages`, unless `parse` gives those too. Of a prompt far over
    `max_length`, only the ends are kept: `cut_length` tokens in all.
    """

    def __init__(
        self,
        found: list[tables.Table],
        parse: Callable[[Row, Any], Row],
        settings: Any,
        tokenizer: Any,
        options: dict[str, Any],
        max_length: int = 2**30,
        media: MediaRows | None = None,
    ) -> None:
        self.media = media
        self.cut_length = 2 * max(max_length, 2**14)  # so most limits share one cache
        self.parse, self.settings = parse, settings
        self.tokenizer, self.options = tokenizer, options
        self.table = datasets.concatenate_datasets([self._current(table) for table in found])
        self.lengths = self.table.data["length"].to_numpy()
        problem = next((x["problem"] for x in _media_of(self.table) if "problem" in x), None)
        if problem and any(map(self.most_media, store.KINDS)):  # else such tags are mere text
            raise ConfigError(problem)

    def row(self, index: int) -> Row:
        """The fields of a `data.Prompt`."""
        stored = self.table[int(index)]
        fields: Row = json.loads(stored["others"])
        fields |= {name: stored[name] for name in ("ids", *_AS_TEXT)}
        if number := json.loads(stored["media"] or "{}").get("number"):
            fields["ids"] = [-number if each < 0 else each for each in fields["ids"]]
        return fields | {name: json.loads(stored[name]) for name in _AS_JSON}

    def most_media(self, kind: str) -> int:
        return max((each.get(kind, 0) for each in _media_of(self.table)), default=0)

    def columns(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """These fields of every row."""
        if not set(names) <= {"ids", "length", *_AS_TEXT, *_AS_JSON}:
            rows = map(self.row, range(len(self.table)))
            yield from (tuple(row[name] for name in names) for row in rows)
            return
        for batch in self.table.data.table.select(list(names)).to_batches():
            chunk = batch.to_pydict()
            columns = [map(json.loads, chunk[n]) if n in _AS_JSON else chunk[n] for n in names]
            yield from zip(*columns, strict=True)

    def column_names(self) -> set[str]:
        """Those that any row has."""
        kinds = self.table.data["column_names"].unique().to_pylist()
        return {name for each in kinds for name in json.loads(each)}

    def last_roles(self) -> set[str]:
        return set(self.table.data["last_role"].unique().to_pylist())

    def _current(self, table: tables.Table) -> datasets.Dataset:
        """The table is read again if a file that it names has changed since."""
        changes: list[Any] = []
        while True:
            rows = self._cached(table, hashlib.sha256(repr(changes).encode()).hexdigest())
            stamps = (pair for each in _media_of(rows) for pair in each.get("stamps", {}).items())
            if not (changed := [(x, now) for x, then in stamps if (now := _stamp(x)) != then]):
                return rows
            changes.append(changed)

    def _cached(self, table: tables.Table, changes: str) -> datasets.Dataset:
        try:  # datasets locks its cache, so one rank does the work while the others wait
            return datasets.Dataset.from_generator(
                lambda: self._tokenised(table),
                features=_FEATURES,
                fingerprint=self._key(table, changes),
                writer_batch_size=WRITTEN_ROWS,
            )
        except datasets.exceptions.DatasetGenerationError as error:
            raise (error.__cause__ or error) from None

    def _key(self, table: tables.Table, changes: str) -> str:
        """Of all that goes into the rows, and that includes the code, which a fork may change."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        code = [*_files_behind(self.parse), *sorted(Path(__file__).parent.glob("*.py"))]
        inputs = (
            (table.name, table.fingerprint, self.settings, self.options, self.cut_length),
            (self.media, changes),
            [file.read_bytes() for file in code],
            backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
            (tokenizer.chat_template, tokenizer.special_tokens_map, tokens.leading_ids(tokenizer)),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]

    def _tokenised(self, table: tables.Table) -> Iterator[Row]:
        folder = Path(table.name).parent
        rows = (
            self._rendered(x, f"{table.name}, row {number}", folder) for number, x in table.rows()
        )
        is_empty = True
        for chunk in _chunks(rows):
            is_empty = False
            # A token has a byte at the least, and a character four at the most.
            short = [text for text, _ in chunk if 4 * len(text) < self.cut_length]
            encoded = iter(tokens.encode(short, self.tokenizer) if short else [])
            for text, fields in chunk:
                if 4 * len(text) < self.cut_length:
                    ids = next(encoded)
                else:
                    ids = tokens.encode_ends(text, self.tokenizer, self.cut_length // 2)
                ids = fields.get("ids", ids)
                yield fields | {"ids": ids, "length": len(ids)}
        if is_empty:
            raise ConfigError(f"{table.name} has no rows. Fill it, or leave it out.")

    def _rendered(self, row: Row, origin: str, folder: Path) -> tuple[str, Row]:
        try:
            fields: Row = {"origin": origin} | self.parse(row, self.settings)
            text = tokens.render(fields["messages"], self.tokenizer, self.options)
            about = self._with_media(row, fields, folder)
            stored = {name: fields.pop(name, "") for name in _AS_TEXT}
            stored["media"] = json.dumps(about) if about else ""
            stored |= {name: json.dumps(fields.pop(name)) for name in _AS_JSON}
            stored["column_names"] = json.dumps(list(row))
            stored["last_role"] = fields["messages"][-1]["role"]
            if "ids" in fields:
                stored["ids"] = [int(each) for each in fields.pop("ids")]
            return text, stored | {"others": json.dumps(fields, default=_refuse)}
        except ValueError as error:
            raise ConfigError(f"{origin}: {error}.") from None

    def _with_media(self, row: Row, fields: Row, folder: Path) -> Row:
        """Puts the ids in `fields`, and returns what the cache must know of the row's media."""
        if self.media is None:
            return {}
        items = self.media.items(row, folder)
        if problem := self.media.check_counts(fields["messages"], items):
            if items or {*self.media.keys.values()} & row.keys():
                raise ValueError(problem)
            return {"problem": f"{fields['origin']}: {problem}."}
        if not items:
            return {}
        given = (fields["messages"], items, self.tokenizer, self.options)
        fields["ids"], number = self.media.encode(*given)
        files = [file for own in items.values() for item in own for file in item["files"]]
        stamps = {file: _stamp(file) for file in [*files, str(store.path_of(number))]}
        return {"number": number, "stamps": stamps} | {kind: len(x) for kind, x in items.items()}


def _media_of(rows: datasets.Dataset) -> Iterator[Row]:
    return (json.loads(text) for text in rows.data["media"].unique().to_pylist() if text)


def _stamp(path: str) -> list[int] | None:
    """In the store, a file's name stands for its content."""
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return [] if Path(path).parent == store.folder() else [status.st_size, status.st_ctime_ns]


def _chunks(rows: Iterator[tuple[str, Row]]) -> Iterator[list[tuple[str, Row]]]:
    chunk, size = [], 0
    for text, fields in rows:
        chunk.append((text, fields))
        size += len(text) + len(fields["ground_truth"]) + len(fields["others"])
        if len(chunk) == CHUNK_ROWS or size > CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _refuse(value: Any) -> None:
    raise ValueError(f"parse_row gave a {type(value).__name__}. Give values that JSON can hold")


def _files_behind(function: Callable[..., Any]) -> list[Path]:
    """Its own file, and those of the modules and names that it imports from beside that file."""
    own = Path(inspect.getfile(function))
    used = map(inspect.getmodule, getattr(function, "__globals__", {}).values())
    files = {Path(file) for each in used if (file := getattr(each, "__file__", None))}
    return sorted({own, *(file for file in files if file.parent == own.parent)})
