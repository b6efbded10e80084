"""A file gives the rows that its writer meant, or is refused."""

import gzip
import json
from unittest import mock

import datasets
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from data_helpers import CUSTOM_COLUMNS, RULES, content, load
from hypothesis import given
from hypothesis import strategies as st

import config
import data
from picoverl.errors import ConfigError
from picoverl.prompts import formats, tables
from picoverl.prompts import rows as row_values

ROWS = [
    tiny.row(
        [{"role": "system", "content": "it's {a} {b}"}, {"role": "user", "content": text}],
        truth,
        extra_info={"n": n, "tags": ["a", "b"]},
    )
    for n, (text, truth) in enumerate([('  say "é",\nnow', "007"), ("array(nan); 1\t2", "1,000")])
]


def frame():
    return pd.DataFrame(ROWS)


def through_arrow():
    """Return a frame as `pd.read_parquet` does: its lists are arrays, which print no commas."""
    return pyarrow.Table.from_pylist(ROWS).to_pandas()


def data_set(**options):
    return datasets.Dataset.from_list(ROWS, **options)


def as_json_text():
    nested = ("prompt", "reward_model", "extra_info")
    return frame().assign(**{name: frame()[name].map(json.dumps) for name in nested})


def with_json_columns():
    kinds = {"prompt": datasets.List(datasets.Json()), "extra_info": datasets.Json()}
    kinds["reward_model"] = {**data_set().features["reward_model"], "ground_truth": datasets.Json()}
    rows = [
        row | {"reward_model": {k: json.dumps(x) for k, x in row["reward_model"].items()}}
        for row in ROWS
    ]
    return datasets.Dataset.from_list(rows, features=datasets.Features(data_set().features | kinds))


def with_an_empty_row():
    return frame().reindex([0, 7, 1])


def titled(path, title):
    path.write_text(f"{title}\n\n{frame().to_csv(index=False)}")


def joined(path):
    parts = (frame()[n : n + 1].to_csv(index=False).encode("utf-8-sig") for n in (0, 1))
    path.write_bytes(b"".join(parts))


def lines(table, path):
    table.to_json(path, orient="records", lines=True)


WRITERS = {
    "a.csv": lambda path: frame().to_csv(path),
    "numpy.csv": lambda path: through_arrow().to_csv(path, index=False),
    "semicolons.csv": lambda path: frame().to_csv(path, sep=";", encoding="cp1252"),
    "a.tsv": lambda path: frame().to_csv(path, sep="\t", encoding="utf-16"),
    "CAPITALS.CSV": lambda path: frame().rename(columns=str.upper).to_csv(path),
    "flat.csv": lambda path: (
        frame()
        .drop(columns="reward_model")
        .join(pd.json_normalize(ROWS)["reward_model.ground_truth"])
        .to_csv(path)
    ),
    "titled.csv": lambda path: titled(path, "My prompts, week 3"),
    "one word.csv": lambda path: titled(path, "Prompt,,,"),
    "joined.csv": joined,
    "empty.csv": lambda path: with_an_empty_row().to_csv(path),
    "empty.jsonl": lambda path: lines(with_an_empty_row(), path),
    "empty.parquet": lambda path: with_an_empty_row().to_parquet(path),
    **{f"a.csv.{end}": lambda path: frame().to_csv(path) for end in ("gz", "bz2", "xz", "zip")},
    "a.jsonl.gz": lambda path: lines(frame(), path),
    "a.json.gz": lambda path: frame().to_json(path, orient="records", indent=1),
    "a.jsonl.zst": lambda path: path.write_bytes(
        pyarrow.compress("\n".join(map(json.dumps, ROWS)).encode(), "zstd", asbytes=True)
    ),
    "a.parquet": lambda path: frame().to_parquet(path),
    "a.parquet.gzip": lambda path: frame().to_parquet(path, compression="gzip"),
    "zipped.parquet.gz": lambda path: path.write_bytes(gzip.compress(frame().to_parquet())),
    "a.feather": lambda path: frame().to_feather(path),
    "text.parquet": lambda path: as_json_text().to_parquet(path),
    "bytes.parquet": lambda path: as_json_text().map(str.encode).to_parquet(path),
    "text.jsonl": lambda path: lines(as_json_text(), path),
    "datasets.csv": lambda path: data_set().to_csv(path),
    "datasets.jsonl": lambda path: data_set().to_json(path),
    "datasets.json": lambda path: data_set().to_json(path, lines=False),
    "objects.json": lambda path: path.write_text("\n".join(json.dumps(x, indent=1) for x in ROWS)),
    "datasets.parquet": lambda path: data_set().to_parquet(path),
    "json_columns.parquet": lambda path: with_json_columns().to_parquet(path),
    "json_columns": lambda path: with_json_columns().save_to_disk(path),
    "shards": lambda path: data_set().save_to_disk(path, num_shards=2),
    "splits": lambda path: datasets.DatasetDict(
        test=data_set().select([0]), train=data_set()
    ).save_to_disk(path),
}


def parsed(path, split="train", held_out=(), encoding=None, **changes):
    settings = data.RowSettings.of(config.Config())._replace(**changes)
    found = tables.find("files", str(path), split, ["prompt", "question"], held_out, encoding)
    return [data.parse_row(row, settings) for table in found for _, row in table.rows()]


def texts(path, **options):
    return [row["messages"][-1]["content"] for row in parsed(path, **options)]


@pytest.mark.parametrize("name", WRITERS)
def test_every_writer_gives_the_clean_files_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    rows = parsed(tmp_path / name, encoding="cp1252" if name == "semicolons.csv" else None)
    assert [(row["messages"], row["ground_truth"], row["extra_info"]) for row in rows] == [
        (row["prompt"], row["reward_model"]["ground_truth"], row["extra_info"]) for row in ROWS
    ]


def test_a_run_gets_the_same_prompts_from_any_writer(toy, tmp_path):
    clean = content(load(toy, tiny.write_rows(tmp_path / "clean.jsonl", ROWS)))
    for name in ("numpy.csv", "a.jsonl.gz", "splits"):
        WRITERS[name](tmp_path / name)
        assert content(load(toy, tmp_path / name)) == clean
    assert len(parsed(tmp_path / "splits", "val")) == len(parsed(tmp_path / "splits/test")) == 1
    assert len(parsed(tmp_path / "splits/train/*")) == 2


@given(
    st.lists(st.text(st.sampled_from("'\"\\{}[],: \naé") | st.just("x")), min_size=1, max_size=3)
)
def test_messages_stored_as_text_are_read_back_whatever_they_say(said):
    messages = [{"role": "user", "content": f"nan array({text}) }} {{"} for text in said]
    messages[-1]["content"] += f"}}] {said[0]}"
    in_numpy = pyarrow.Table.from_pylist([{"a": messages}]).to_pandas()["a"][0]
    for stored in (json.dumps(messages), repr(messages), str(in_numpy)):
        assert row_values.as_messages(stored, "prompt", None, None) == messages


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2, 3]",
        "[{'a': 1}]",
        "[{'role': 'user', 'content': 'hi'}] What is [this]?",
        "  indented",
    ],
)
def test_other_text_stays_text(tmp_path, text):
    pd.DataFrame({"prompt": [text], "n": [1]}).to_csv(tmp_path / "a.csv")
    assert texts(tmp_path / "a.csv") == [text]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "[{'role': 'user', 'content': 'cut sh"},
        {"prompt": "[{'role': 'user', 'content': open('made', 'w').name}]"},
        {"prompt": "[{'role': 'user', 'content': " + "[" * 9999},
        {"prompt": "x", "reward_model": "{'ground_truth': array([0, 1, ..., 9])}"},
    ],
)
def test_a_nested_value_that_cannot_be_parsed_is_refused(toy, tmp_path, row):
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv")
    with pytest.raises(ConfigError, match="a.csv, row 2: column .* cannot be read"):
        load(toy, tmp_path / "a.csv")


def test_a_file_that_pads_its_cells_is_read_without_the_padding(toy, tmp_path):
    (tmp_path / "a.csv").write_text('q, a\nx, "1,000"\n')
    assert load(toy, tmp_path / "a.csv", CUSTOM_COLUMNS)[0].ground_truth == "1,000"


@pytest.mark.parametrize(
    "saved",
    [
        *(f"{text}\n".encode() + b"it\x92s" for text in ("café", "“a”", "日本", "да", "🙂")),
        ("plain\n" * 5000 + "café\n").encode() + b"it\x92s",
        "x\nСколько будет?".encode("cp1251"),
        "x\n一加一等于几".encode("gbk"),
    ],
    ids=range(8),
)
def test_another_encoding_or_a_stray_byte_is_refused(tmp_path, saved):
    (tmp_path / "a.csv").write_bytes(b"prompt\n" + saved)
    line = 2 + saved.count(b"\n")
    with pytest.raises(ConfigError, match=f"a.csv, row {line}: .*UTF-8"):
        parsed(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.xz", "a.csv.bz2", "a.csv.zip", "a.feather"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    WRITERS[name](tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(ConfigError, match=f"cannot read .*{name}"):
        parsed(tmp_path / name)


@given(
    st.lists(st.dictionaries(st.text("a]"), st.text('],{"\\\n') | st.integers()), max_size=4),
    st.integers(1, 9),
    st.integers(1, 30),
)
def test_an_array_is_read_in_chunks_and_refused_if_cut(tmp_path_factory, rows, chunk, cut):
    path, text = tmp_path_factory.mktemp("json") / "a.json", json.dumps(rows, indent=1)
    with mock.patch.object(formats, "CHUNK", chunk):
        path.write_text(text)
        assert [row for _, row in formats.read("key", path, [])] == rows
        path.write_text(text[:-cut] or "[")
        with pytest.raises(ConfigError, match="not valid JSON"):
            list(formats.read("key", path, []))


def test_the_rows_in_a_folder_are_read_or_it_is_refused(toy, tmp_path, capsys):
    (tmp_path / "more").mkdir()
    for name in ("a.jsonl", "a.jsonl.gz", "b.jsonl.gz", "test.jsonl", "more/c.jsonl", "d.xlsx"):
        lines(pd.DataFrame({"prompt": [name]}), tmp_path / name)
    for name in ("README.md", "make.py", "more/cat.png"):
        (tmp_path / name).touch()
    assert texts(tmp_path / "**/*.jsonl", held_out=[f"{tmp_path}/t*"]) == [
        "a.jsonl",
        "more/c.jsonl",
    ]
    with pytest.raises(ConfigError, match="also holds a.jsonl.gz, d.xlsx, more, whose rows"):
        load(toy, tmp_path)

    (tmp_path / "d.xlsx").unlink()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    setup = toy.prepare(
        "data.train_batch_size=1 actor.ppo_mini_batch_size=1",
        f"data.train_files={tmp_path}",
        f"data.val_files=[{tmp_path}/more/../test.jsonl,{tmp_path}/more]",
    )
    trained = [prompt.messages[0]["content"] for prompt in setup.prompts.take(range(2))]
    assert (len(setup.prompts), trained) == (2, ["a.jsonl", "b.jsonl.gz"])
    said = capsys.readouterr().err
    assert "also holds a.jsonl.gz, make.py, more," in said and "leaves out test.jsonl" in said


def test_the_named_column_is_the_answer(toy, tmp_path):
    row = {"question": "x", "answer": "so\n#### 5", "gold": 4, "worked": "so\n#### 1,003"}
    file = tiny.write_rows(tmp_path / "a.jsonl", [row])
    found = [
        parsed(file, answer_key=key)[0]["ground_truth"] for key in ("gold", "answer", "worked")
    ]
    assert found == [4, "5", "1003"] and parsed(file)[0]["ground_truth"] == "5"
    with pytest.raises(ConfigError, match="column golt is missing"):
        load(toy, file, RULES, "data.answer_key=golt")
    published = tiny.write_rows(file, [{"question": "x", "answer": "#### 5"}])  # mixed with others
    assert parsed(published, answer_key="gold")[0]["ground_truth"] == "5"


@pytest.mark.slow
def test_a_file_may_hold_more_text_than_an_arrow_array(toy, tmp_path):
    rows = [tiny.row(f"{n}", "x" * 2_200_000) for n in range(1024)]
    chunks = [pyarrow.Table.from_pylist(rows[n : n + 64]) for n in range(0, 1024, 64)]
    pyarrow.parquet.write_table(pyarrow.concat_tables(chunks), tmp_path / "a.parquet")
    (tmp_path / "whole.py").write_text(
        "compute_score = lambda ground_truth, **_: len(ground_truth)"
    )
    run = toy.train(
        f"data.train_files={tmp_path}/a.parquet reward.num_workers=2",
        f"reward.custom_reward_function.path={tmp_path}/whole.py",
    )
    assert run.series("critic/score/mean") == [2_200_000] * 2
