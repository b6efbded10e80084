"""Tokenises each prompt once, into an Arrow table on disk that the ranks of a machine share."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import datasets
from numpy.typing import NDArray

from picoverl.errors import ConfigError
from picoverl.prompts import checks, tables, tokens
from picoverl.prompts.media_columns import MediaColumns
from picoverl.prompts.rows import MEDIA_KINDS, Row, media_folder, writing_cache
from picoverl.prompts.tokens import Messages
from picoverl.redaction import redact

# How much is tokenised in one call, which takes about 300 bytes of memory per character.
CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 2**18
WRITER_BATCH_ROWS = 32  # this many rows wait in memory to be written, however large they are

_CODE_FOLDERS = ("prompts", "extensions/conversations", "extensions/sft")

# The fields that are checked in every row have their own columns. All other fields, including any
# that a fork adds, share the column "others". They are JSON, as Arrow would force one type on them.
_TEXT_FIELDS = ("origin", "data_source", "teacher_key")
_FIELD_COLUMNS = ("ids", "ground_truth", *_TEXT_FIELDS)
_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    length=datasets.Value("int32"),
    digest=datasets.Value("int64"),  # of the user's row and its media
    origin=datasets.Value("large_string"),
    data_source=datasets.Value("large_string"),
    teacher_key=datasets.Value("large_string"),
    ground_truth=datasets.Value("large_string"),  # JSON
    others=datasets.Value("large_string"),  # JSON
    column_names=datasets.Value("large_string"),  # JSON: the names in the user's row
    media=datasets.Value("large_string"),  # JSON, or empty: see `PromptCache._add_media`
)


class Renderer(Protocol):
    """Applies the chat template: to a prompt, or in SFT to a whole conversation."""

    def text(self, messages: Messages, options: dict[str, Any], check: bool = True) -> str:
        """Return the text to tokenise. With `check`, raise ValueError if a part of it is lost."""

    def cache_key(self) -> list[Any]:
        """Return what the text depends on, besides the tokenizer and the arguments."""


class PromptCache:
    """The tokenised rows of some tables.

    `parse(row, settings)` returns a prompt's fields. Its messages are rendered by `renderer` with
    `options` and tokenised, unless `parse` returns the `ids` too. A prompt that is far longer
    than `max_length` keeps only its two ends, `cut_length` tokens in all.
    """

    def __init__(
        self,
        found: list[tables.Table],
        parse: Callable[[Row, Any], Row],
        settings: Any,
        tokenizer: Any,
        renderer: Renderer,
        options: dict[str, Any],
        max_length: int,
        media: MediaColumns,
    ) -> None:
        self.parse = parse
        self.settings = settings
        self.tokenizer = tokenizer
        self.options = options
        self.media = media
        self.renderer = renderer
        self.cut_length = 2 * max(max_length, 2**14)  # so that most limits share one cache
        self.table = datasets.concatenate_datasets([self._up_to_date(table) for table in found])
        self.lengths = self.table.data["length"].to_numpy()

        if self.has_media():  # in data without any media, a tag like <image> is just text
            for note in _media_notes(self.table):
                if "problem" in note:
                    raise ConfigError(note["problem"])

    # Reading

    def row(self, index: int) -> Row:
        """Return the fields of a `data.Prompt`."""
        stored = self.table[int(index)]
        fields: Row = json.loads(stored["others"])
        for name in _FIELD_COLUMNS:
            fields[name] = stored[name]
        fields["ground_truth"] = json.loads(stored["ground_truth"])

        # The column of ids has 32 bits, too few for a media record's number, and holds -1 for it.
        number = json.loads(stored["media"] or "{}").get("number")
        if number:
            fields["ids"] = [-number if token < 0 else token for token in fields["ids"]]
        return fields

    def columns(self, *names: str) -> Iterator[tuple[Any, ...]]:
        """Yield these fields of every row. Each must be in `_FIELD_COLUMNS`."""
        for batch in self.table.data.table.select(list(names)).to_batches():
            chunk = batch.to_pydict()
            if "ground_truth" in chunk:
                chunk["ground_truth"] = map(json.loads, chunk["ground_truth"])
            yield from zip(*(chunk[name] for name in names), strict=True)

    def other_fields(self) -> Iterator[Row]:
        """Yield, for every row, the fields that are not in `_FIELD_COLUMNS`."""
        for text in self.table.data["others"]:
            yield json.loads(text.as_py())

    def fingerprint(self, indices: NDArray[Any]) -> str:
        """Hash the content of these rows, in order. Paths and the chat template play no part."""
        digests = self.table.data["digest"].to_numpy()[indices]
        return hashlib.sha256(digests.tobytes()).hexdigest()[:32]

    def column_names(self) -> set[str]:
        """Return the name of every column that any of the user's rows has."""
        names: set[str] = set()
        for text in self.table.data["column_names"].unique().to_pylist():
            names.update(json.loads(text))
        return names

    def most_media(self, kind: str) -> int:
        """Return the largest number of items of this kind in any one prompt."""
        return max((note.get(kind, 0) for note in _media_notes(self.table)), default=0)

    def has_media(self) -> bool:
        return any(map(self.most_media, MEDIA_KINDS))

    # Building

    def _up_to_date(self, table: tables.Table) -> datasets.Dataset:
        """Return the table's cached rows, built again if a media file has changed since."""
        changes: list[Any] = []
        while True:
            rows = self._load_or_build(table, changes)
            changed = _changed_media_files(rows)
            if not changed:
                return rows
            changes.append(changed)  # this gives the next try another key

    def _load_or_build(self, table: tables.Table, media_changes: list[Any]) -> datasets.Dataset:
        key = self._key(table, media_changes)
        with writing_cache():
            try:  # `datasets` locks its cache, so one rank does the work while the others wait
                return datasets.Dataset.from_generator(
                    lambda: self._tokenised(table),
                    features=_FEATURES,
                    fingerprint=key,
                    writer_batch_size=WRITER_BATCH_ROWS,
                )
            except datasets.exceptions.DatasetGenerationError as error:
                raise (error.__cause__ or error) from None

    def _key(self, table: tables.Table, media_changes: list[Any]) -> str:
        """Hash everything that the rows depend on. That includes the code, which a fork edits."""
        tokenizer = self.tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):
            vocabulary = tokenizer.backend_tokenizer.to_str()
        else:
            vocabulary = sorted(tokenizer.get_vocab().items())
        code = _source_files(self.parse)
        for folder in _CODE_FOLDERS:
            code += sorted(Path(__file__).parents[1].glob(f"{folder}/*.py"))
        inputs = (
            (table.name, redact(table.name), table.fingerprint),
            (self.settings, self.options, self.cut_length, self.renderer.cache_key()),
            (self.media.cache_key(), media_changes),
            [file.read_bytes() for file in code],
            (vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map),
            tokens.leading_ids(tokenizer),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]

    def _tokenised(self, table: tables.Table) -> Iterator[Row]:
        """Yield the table's rows as they are stored."""
        is_empty = True
        for texts, rows in self._rendered_chunks(table):
            is_empty = False
            for stored, ids in zip(rows, self._encode(texts), strict=True):
                stored.setdefault("ids", ids)
                stored["length"] = len(stored["ids"])
                yield stored
        if is_empty:
            raise ConfigError(f"{table.name} has no rows. Fill it, or leave it out.")

    def _encode(self, texts: list[str]) -> Iterator[list[int]]:
        """Yield each text's ids. The short texts are tokenised in one call, which is faster."""
        # A character is at most four bytes, and a token at least one.
        surely_fits = self.cut_length // 4
        short = [text for text in texts if len(text) < surely_fits]
        short_ids = iter(tokens.encode(short, self.tokenizer))
        for text in texts:
            if len(text) < surely_fits:
                yield next(short_ids)
            else:
                yield tokens.encode_ends(text, self.tokenizer, self.cut_length // 2)

    def _rendered_chunks(self, table: tables.Table) -> Iterator[tuple[list[str], list[Row]]]:
        """Yield the prompts' texts and their stored columns, a bounded amount at a time."""
        folder = Path(table.name).parent
        name = redact(table.name)  # origins are stored, and the path may come from the environment
        texts, rows, characters = [], [], 0
        for number, row in table.rows():
            origin = f"{name}, row {number}"
            try:
                text, stored = self._render(row, origin, folder)
            except ValueError as error:
                raise ConfigError(f"{origin}: {error}.") from None
            texts.append(text)
            rows.append(stored)
            characters += len(text) + len(stored["ground_truth"]) + len(stored["others"])
            if len(rows) == CHUNK_ROWS or characters > CHUNK_CHARACTERS:
                yield texts, rows
                texts, rows, characters = [], [], 0
        if rows:
            yield texts, rows

    def _render(self, row: Row, origin: str, folder: Path) -> tuple[str, Row]:
        """Return a row's text, with the chat template applied, and the columns to store."""
        fields: Row = {"origin": origin} | self.parse(row, self.settings)
        items = self.media.take_items(row, fields["messages"], folder)
        inputs = checks.checked_row_inputs(fields.pop("template_inputs", {}), row, self.tokenizer)
        if inputs:
            fields["template_inputs"] = inputs
        options = tokens.with_row_inputs(self.options, inputs)
        text = self.renderer.text(fields["messages"], options, check="ids" not in fields)
        media_note = self._add_media(row, items, fields, options, folder)
        stored: Row = {
            "digest": _digest(row | media_note.pop("digests", {})),
            "media": json.dumps(media_note) if media_note else "",
            "column_names": json.dumps(list(row)),
            "ground_truth": json.dumps(fields.pop("ground_truth")),
        }
        for name in _TEXT_FIELDS:
            stored[name] = fields.pop(name, "")
        if "ids" in fields:
            stored["ids"] = list(map(int, fields.pop("ids")))
        stored["others"] = json.dumps(fields, default=_refuse_non_json)
        return text, stored

    def _add_media(
        self, row: Row, values: dict[str, list[Any]], fields: Row, options: Row, folder: Path
    ) -> Row:
        """Put the ids of a row with media into `fields`, and return a note about those media.

        The note has the `number` of their record, `stamps` of their files, their `digests` by
        column, and a count for each kind. A row that has a tag but no media column gets a
        `problem` instead.
        """
        mismatch = self.media.tag_mismatch(fields["messages"], values)
        if mismatch and (values or self.media.has_column(row)):
            raise ValueError(mismatch)
        if mismatch:
            return {"problem": f"{fields['origin']}: {mismatch}."}
        if not values:
            return {}
        from picoverl.extensions.media import rows

        messages = fields["messages"]
        fields["ids"], note = rows.encode(messages, values, folder, self.media, options)
        return note


def _digest(row: Row) -> int:
    text = json.dumps(row, sort_keys=True)
    # Binary values have become the paths of files that are named by their content.
    text = text.replace(json.dumps(str(media_folder())).strip('"'), "")
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def _media_notes(rows: datasets.Dataset) -> Iterator[Row]:
    """Yield the distinct notes that `PromptCache._add_media` made for these rows."""
    for text in rows.data["media"].unique().to_pylist():
        if text:
            yield json.loads(text)


def _changed_media_files(rows: datasets.Dataset) -> list[Any]:
    """Return the path and new stamp of each media file that changed after the rows were cached."""
    changed = []
    for note in _media_notes(rows):
        if "stamps" in note:
            from picoverl.extensions.media import store

            changed += store.changed_since(note["stamps"])
    return changed


def _refuse_non_json(value: Any) -> None:
    raise ValueError(f"parse_row gave a {type(value).__name__}. Give values that JSON can hold")


def _source_files(function: Callable[..., Any]) -> list[Path]:
    """Return the function's file, and the files in the same folder that it imports from."""
    home = Path(inspect.getfile(function))
    files = {home}
    for value in getattr(function, "__globals__", {}).values():
        file = getattr(inspect.getmodule(value), "__file__", None)
        if file and Path(file).parent == home.parent:
            files.add(Path(file))
    return sorted(files)
