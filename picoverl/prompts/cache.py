"""Prompts, each tokenised once, in an Arrow table on disk that the ranks of a machine share."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets

from picoverl.errors import ConfigError
from picoverl.prompts import tables, tokens

Row = dict[str, Any]
CHUNK_ROWS, CHUNK_CHARACTERS = 1000, 2**18  # tokenised at once, which takes 300 bytes a character
WRITTEN_ROWS = 32  # held until they are written, however large

# Columns of their own, for the checks that go through every row. The other fields, whatever a
# fork makes them, share one. As JSON, since Arrow would give all rows one type.
_AS_TEXT = ("origin", "data_source", "teacher_key")
_AS_JSON = ("ground_truth",)
_ABOUT = ("column_names", "last_role")  # no fields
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
    ) -> None:
        self.cut_length = 2 * max(max_length, 2**14)  # so most limits share one cache
        self.parse, self.settings = parse, settings
        self.tokenizer, self.options = tokenizer, options
        self.table = datasets.concatenate_datasets([self._cached(table) for table in found])
        self.lengths = self.table.data["length"].to_numpy()

    def row(self, index: int) -> Row:
        """The fields of a `data.Prompt`."""
        stored = self.table[int(index)]
        fields: Row = json.loads(stored["others"])
        fields |= {name: stored[name] for name in ("ids", *_AS_TEXT)}
        return fields | {name: json.loads(stored[name]) for name in _AS_JSON}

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

    def _cached(self, table: tables.Table) -> datasets.Dataset:
        try:  # datasets locks its cache, so one rank does the work while the others wait
            return datasets.Dataset.from_generator(
                lambda: self._tokenised(table),
                features=_FEATURES,
                fingerprint=self._key(table),
                writer_batch_size=WRITTEN_ROWS,
            )
        except datasets.exceptions.DatasetGenerationError as error:
            raise (error.__cause__ or error) from None

    def _key(self, table: tables.Table) -> str:
        """Of all that goes into the rows, and that includes the code, which a fork may change."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        code = [*_files_behind(self.parse), *sorted(Path(__file__).parent.glob("*.py"))]
        inputs = (
            (table.name, table.fingerprint, self.settings, self.options, self.cut_length),
            [file.read_bytes() for file in code],
            backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
            (tokenizer.chat_template, tokenizer.special_tokens_map, tokens.leading_ids(tokenizer)),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]

    def _tokenised(self, table: tables.Table) -> Iterator[Row]:
        rows = (self._rendered(row, f"{table.name}, row {number}") for number, row in table.rows())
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

    def _rendered(self, row: Row, origin: str) -> tuple[str, Row]:
        try:
            fields: Row = {"origin": origin} | self.parse(row, self.settings)
            text = tokens.render(fields["messages"], self.tokenizer, self.options)
            stored = {name: fields.pop(name, "") for name in _AS_TEXT}
            stored |= {name: json.dumps(fields.pop(name)) for name in _AS_JSON}
            stored["column_names"] = json.dumps(list(row))
            stored["last_role"] = fields["messages"][-1]["role"]
            if "ids" in fields:
                stored["ids"] = [int(each) for each in fields.pop("ids")]
            return text, stored | {"others": json.dumps(fields, default=_refuse)}
        except ValueError as error:
            raise ConfigError(f"{origin}: {error}.") from None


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
