"""Data files become the right prompts, and a bad row is refused by its number."""

import csv
import functools
import json
import os
import re
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import tokenizers
import torch
import transformers
from data_helpers import CUSTOM_COLUMNS, RULES, SMALL, content, load
from hypothesis import given
from hypothesis import strategies as st

import data
from picoverl.errors import ConfigError
from picoverl.prompts import tables, tasks, tokens


def text_of(prompt):
    return tiny.tokenizer().decode(prompt.ids)


def test_parquet_and_json_give_the_same_plain_values(toy, tmp_path):
    rows = [
        tiny.row("one", 18, extra_info={"a": 1}),
        tiny.row([{"role": "user", "content": "two", "name": "x"}], 7, extra_info={"b": 2}),
        tiny.row("three", 0, extra_info=None),
    ]
    (tmp_path / "parts").mkdir()
    for name, part in (("a", rows[:2]), ("b", rows[2:])):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(part), tmp_path / "parts" / f"{name}.parquet"
        )
    (tmp_path / "parts" / "README.md").write_text("not data")
    (tmp_path / "array.json").write_text(json.dumps(rows, indent=2))
    untidy = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
    (tmp_path / "untidy.jsonl").write_bytes(untidy.encode())

    clean = load(toy, tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert (
        repr([(p.ground_truth, p.extra_info) for p in clean])
        == "[(18, {'a': 1}), (7, {'b': 2}), (0, {})]"
    )
    listed = f"[{tmp_path}/parts/a.parquet,{tmp_path}/parts/b.parquet]"
    for files in ("parts", "parts/*.parquet", "array.json", "untidy.jsonl"):
        assert content(load(toy, tmp_path / files)) == content(clean) == content(load(toy, listed))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.csv", b'q,a\n"x, y",007\nz,"1,000"\n'),
        ("a.tsv", "q\ta\nx, y\t007\nz\t1,000\n".encode("utf-16")),
        ("a.csv", "sep=;\r\nq;a\r\nx, y;007\r\n;\r\nz;1,000\r\n".encode("utf-8-sig")),
        ("a.csv", b'Q,A\n"x, y",007\nz,"1,000"\n'),
        ("a.csv", b'My title,,\n\n,a,q\n0,007,"x, y"\n1,"1,000",z'),
    ],
)
def test_spreadsheets_keep_answers_as_typed(toy, tmp_path, monkeypatch, name, saved):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).write_bytes(saved)
    prompts = load(toy, f"~/{name}", CUSTOM_COLUMNS)
    assert [(p.messages[0]["content"], p.ground_truth) for p in prompts] == [
        ("x, y", "007"),
        ("z", "1,000"),
    ]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("text", ["„Fuß“ café", "\x1b[0m \x1b[0m é", "« été\xa0»", "– –"])
def test_text_reads_the_same_in_every_encoding(tmp_path, encoding, text):
    (tmp_path / "a.csv").write_bytes(("q\n" + "plain\n" * 2000 + text).encode(encoding))
    setting = encoding if encoding == "cp1252" else None  # the others are recognised
    (table,) = tables.find("files", str(tmp_path / "a.csv"), "train", ["q"], encoding=setting)
    assert list(table.rows())[-1][1] == {"q": text}


def test_a_code_page_is_named_and_never_guessed(toy, tmp_path):
    file = tmp_path / "a.csv"

    def read(*changes):
        return load(toy, file, *changes)[0].messages[0]["content"]

    file.write_bytes("prompt\nłąka".encode("cp1250"))
    with pytest.raises(ConfigError, match="a.csv, row 2: this is not UTF-8.*data.encoding"):
        read()
    assert read("data.encoding=cp1250") == "łąka"
    assert read("data.encoding=cp1252") == "³¹ka"  # and not the cached row
    with pytest.raises(ConfigError, match="row 2: this is not ASCII"):
        read("data.encoding=ascii")
    for unknown in ("cp125", "hex"):
        with pytest.raises(ConfigError, match=f"data.encoding: .*{unknown}"):
            read(f"data.encoding={unknown}")
    file.write_bytes("prompt\nłąka".encode())  # as a validation file beside Excel's may be
    with pytest.raises(ConfigError, match="a.csv is valid UTF-8, which data.encoding=cp1250"):
        read("data.encoding=cp1250")
    assert read("data.encoding=utf8") == "łąka"
    file.write_bytes(b"prompt\nplain")
    assert read("data.encoding=cp1250") == "plain"
    for marked in ("utf-8-sig", "utf-16"):  # a byte-order mark overrules the setting
        file.write_bytes("prompt\nłąka".encode(marked))
        assert read("data.encoding=cp1250") == "łąka"


@given(
    st.lists(
        st.tuples(*[st.text('a1 ,;"\n\t|é', min_size=1).map("x{}".format)] * 2),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("q", "r"), *rows])
    (table,) = tables.find("key", str(path), "train", ["q"])
    assert [(row["q"], row["r"]) for _, row in table.rows()] == rows


GOOD = json.dumps(tiny.row("fine", source="gsm8k")) + "\n\n"


@pytest.mark.parametrize(
    ("name", "saved", "words"),
    [
        (
            "a.jsonl",
            '{"problem": "x", "solution": "1"}',
            "row 1: column prompt is missing.*problem, solution",
        ),
        ("a.jsonl", GOOD + json.dumps(tiny.row(None)), "row 3: column prompt is missing or null"),
        ("a.jsonl", GOOD + json.dumps(tiny.row(" ")), "row 3: column prompt is empty"),
        (
            "a.jsonl",
            GOOD + json.dumps(tiny.row([{"content": "x"}])),
            "row 3: column prompt must hold",
        ),
        (
            "a.jsonl",
            GOOD + json.dumps(tiny.row("x", source="new")),
            "row 3: column data_source is 'new'",
        ),
        (
            "a.jsonl",
            GOOD + json.dumps(tiny.row("x", None, "gsm8k")),
            "row 3: column reward_model.ground_truth is missing",
        ),
        (
            "a.jsonl",
            GOOD + json.dumps(tiny.row("x", "many", "gsm8k")),
            "row 3: column .* holds 'many'",
        ),
        ("a.jsonl", GOOD + json.dumps(tiny.row("x", extra_info=3)), "row 3: column extra_info"),
        ("a.jsonl", GOOD + json.dumps(tiny.row("\ud800")), "row 3: .*surrogate"),
        ("a.jsonl", GOOD + '{"prompt": "cut', "row 3: not valid JSON"),
        ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', "row 3: .*occurs twice"),
        ("a.jsonl", GOOD + '{"a":' * 100_000, "row 3: .*nested"),
        ("a.jsonl", GOOD + "7", "row 3: a row must be an object"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "prompt,answer\nx,1,000\n", "row 2: it has more cells"),
        ("a.csv", 'prompt,answer\n"x,1\ny,2\n', "row 2: unexpected end"),
        ("a.parquet", "not parquet", "cannot read"),
        ("a.txt", "text", "no known kind"),
    ],
)
def test_a_bad_row_is_named(toy, tmp_path, name, saved, words):
    (tmp_path / name).write_text(saved)
    good = tiny.write_rows(tmp_path / "good.jsonl", [json.loads(GOOD)])
    with pytest.raises(ConfigError, match=words) as refusal:
        load(toy, good, RULES, f"data.val_files={tmp_path / name}")
    assert name in str(refusal.value)


def test_a_custom_scorer_needs_no_answers_but_gets_no_gaps(toy, tmp_path):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("a", None)])
    assert load(toy, file)[0].ground_truth is None
    with pytest.raises(ConfigError, match="row 1: column anser is missing"):
        load(toy, file, "data.answer_key=anser")
    with pytest.raises(ConfigError, match="row 2: .* is missing or null"):
        load(toy, tiny.write_rows(file, [tiny.row("a", 0), tiny.row("b", None)]))


def test_the_length_limit_counts_the_tokens_that_are_used(toy, tmp_path):
    rows = [tiny.row("0123456789x"[:length]) for length in (9, 10, 11)]  # the template adds 6
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    limit = "data.max_prompt_length=16"
    with pytest.raises(ConfigError, match="row 3: the prompt has 17 tokens"):
        load(toy, file, limit)
    setup = toy.prepare(
        SMALL,
        limit,
        f"data.train_files={file} data.val_files={file} data.filter_overlong_prompts=true",
    )
    for prompts in (setup.prompts, setup.val_prompts):
        assert prompts.summary.startswith("3 rows read, 2 kept, 1 dropped")
    with pytest.raises(ConfigError, match="0 kept"):
        load(toy, file, "data.max_prompt_length=4 data.filter_overlong_prompts=true")
    cut = {
        side: text_of(load(toy, file, limit, f"data.truncation={side}")[2])
        for side in ("left", "right", "middle")
    }
    assert cut == {
        "left": "<s>:0123456789x<end>a:",
        "right": "<s>u:0123456789x<end>a",
        "middle": "<s>u:012346789x<end>a:",
    }


def test_templates_and_exactly_one_bos(toy, tmp_path):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi"}])
    base = tiny.save(tmp_path / "base", words=tiny.tokenizer(template=None))
    for changes, expected in {
        "": "<s>u:hi<end>a:",
        "data.system_prompt=be data.prompt_suffix=now": "<s>s:be<end>u:hi now<end>a:",
        "data.apply_chat_template_kwargs.opener=so": "<s>u:hi<end>a:so",
        "model.custom_chat_template={{messages[0].content}}!": "<s>hi!",
        f"model.path={base}": "<s>hi",
    }.items():
        assert text_of(load(toy, file, changes)[0]) == expected
    with pytest.raises(ConfigError, match="row 1: the chat template fails"):
        load(toy, file, "model.custom_chat_template={{raise_exception('no')}}")


def test_the_source_comes_from_its_column_or_the_default(toy, tmp_path):
    file = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"q": "x", "a": 1, "kind": "arithmetic"}, {"q": "y", "a": 2}]
    )
    prompts = load(
        toy, file, CUSTOM_COLUMNS, RULES, "data.reward_fn_key=kind data.default_source=gsm8k"
    )
    assert [prompt.data_source for prompt in prompts] == ["arithmetic", "gsm8k"]


def test_order_follows_the_seed_and_the_epoch(toy):
    def order(*changes, first=0):
        prompts = toy.prepare(*changes).prompts
        numbers = range(first, first + prompts.batches_per_epoch)
        return [int(p.origin.split()[-1]) for number in numbers for p in prompts.batch(number)]

    assert order("data.shuffle=false") == sorted(order()) == list(range(1, 13))
    assert order() == order("trainer.seed=1 data.seed=0") != order("trainer.seed=1")
    assert order() != order(first=3)
    assert order("data.train_max_samples=4 data.shuffle=false") == [1, 2, 3, 4]
    assert sorted(order("data.train_max_samples=4")) == sorted(
        order("data.train_max_samples=4", first=1)
    )


def test_the_cache_is_used_until_the_file_changes(toy, tmp_path, monkeypatch):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("old")])
    load(toy, file)
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "render", None)
        assert "old" in text_of(load(toy, file)[0])
    before = file.stat()
    tiny.write_rows(file, [tiny.row("new")])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # and its size is the same too
    assert "new" in text_of(load(toy, file)[0])


def test_the_cache_follows_the_tokenizers_content(toy, tmp_path):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row("x")])
    ids = []
    for known in (tiny.TOKENS, [{"x": "y", "y": "x"}.get(each, each) for each in tiny.TOKENS]):
        model = tiny.save(tmp_path / "model", words=tiny.tokenizer(tokens=known))
        os.utime(model / "tokenizer.json", ns=(0, 0))
        ids.append(load(toy, file, f"model.path={model}")[0].ids[3].item())
    assert ids == [tiny.TOKENS.index("x"), tiny.TOKENS.index("y")]


@pytest.mark.parametrize("source", ["builtin:reviews", "someone/else", "binary.parquet"])
def test_a_cache_that_cannot_be_written_names_its_variable(toy, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    table = pyarrow.Table.from_pylist([{"prompt": "x", "blob": b"\x89"}])
    pyarrow.parquet.write_table(table, "binary.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "binary.parquet/cache")
    with pytest.raises(ConfigError, match="Cannot write .*/cache.*HF_DATASETS_CACHE.*HF_HOME"):
        load(toy, source)


def test_the_fingerprint_is_of_the_kept_rows_in_their_order(toy, tmp_path):
    def fingerprint(rows, *changes, name="a.jsonl"):
        file = tiny.write_rows(tmp_path / name, rows)
        return toy.prepare(SMALL, f"data.train_files={file}", *changes).prompts.fingerprint

    rows = tiny.prompts(3)
    usual = fingerprint(rows)
    assert fingerprint(rows, "model.custom_chat_template={{messages}}", name="b.json") == usual
    assert fingerprint([dict(reversed(row.items())) for row in rows]) == usual
    assert fingerprint([*rows, tiny.row("x" * 500)], "data.filter_overlong_prompts=true") == usual
    other_answer = [*rows[:2], rows[2] | {"reward_model": {"ground_truth": "9"}}]
    assert len({usual, *map(fingerprint, (rows[::-1], rows[:2], other_answer))}) == 4


def chat(*roles):
    return [{"role": role, "content": f"{index}"} for index, role in enumerate(roles)]


# It writes only the roles that it knows, as Qwen's do, and edits their text.
CHOOSY = (
    "{% for m in messages if m.role in ['user', 'assistant'] %}{% generation %}"
    "{{ m.content.split('/')[-1] }}{% endgeneration %}<end>{% endfor %}"
    "{% if enable_thinking is undefined %}{% set enable_thinking = true %}{% endif %}"
    "{% set thinking = '?' if enable_thinking else '!' %}{{ thinking }}"
)


@pytest.fixture(scope="module")
def choosy(toy):
    return f"model.path={tiny.save(toy.root / 'choosy', words=tiny.tokenizer(CHOOSY))}"


@pytest.mark.parametrize(
    ("roles", "changes", "words"),
    [
        (["boss"], "", "row 2: .* leaves out message 1, whose role is 'boss'"),
        (["user", "assistant", "judge"], "", "row 2: .*message 3, whose role is 'judge'"),
        (["system", "user"], "", "row 2: .*message 1, whose role is 'system'"),
        (["user"], "data.system_prompt=be", "row 1: .*'system'.*data.system_prompt"),
        (["boss"], "data.prompt_suffix=now", "row 2: .*'boss'"),
        (["boss", "assistant"], "data.messages_key=chat", "row 2: .*'boss'"),
    ],
)
def test_a_message_that_the_template_leaves_out_is_refused(
    toy, tmp_path, choosy, roles, changes, words
):
    good = {"prompt": "0", "chat": chat("user", "assistant")}
    rows = [good, {"prompt": chat(*roles), "chat": chat(*roles)}]
    with pytest.raises(ConfigError, match=f"a.jsonl, {words}"):
        load(toy, tiny.write_rows(tmp_path / "a.jsonl", rows), choosy, changes)


def test_a_message_that_the_template_cuts_is_refused_though_its_roles_have_passed(
    toy, tmp_path, choosy
):
    rows = [{"prompt": "a"}, {"prompt": "/a"}, {"prompt": "a/a"}]
    with pytest.raises(ConfigError, match="a.jsonl, row 3: .* leaves out message 1"):
        load(toy, tiny.write_rows(tmp_path / "a.jsonl", rows), choosy)


def test_any_role_is_fine_if_the_template_writes_it(toy, tmp_path):
    file = tiny.write_rows(tmp_path / "a.jsonl", [tiny.row(chat("host"))])
    assert text_of(load(toy, file)[0]) == "<s>h:0<end>a:"


def test_a_final_answer_in_the_prompt_is_refused_until_it_is_meant(toy, tmp_path):
    def file(role):
        return tiny.write_rows(tmp_path / "a.jsonl", [tiny.row("x"), tiny.row(chat("user", role))])

    key = "data.continue_final_message"
    assert text_of(load(toy, file("assistant"), f"{key}=true")[1]) == "<s>u:0<end>a:1"
    assert text_of(load(toy, file("assistant"), f"{key}=false")[1]) == "<s>u:0<end>a:1<end>a:"
    base = tiny.save(tmp_path / "base", words=tiny.tokenizer(template=None))
    for role, changes in [
        ("assistant", ""),
        ("assistant", f"model.path={base}"),
        ("gpt", ""),
        ("Assistant", ""),
    ]:
        with pytest.raises(ConfigError, match=f"a.jsonl, row 2: .*{key}"):
            load(toy, file(role), changes)


def test_an_argument_that_the_template_never_reads_is_refused(toy, tmp_path, choosy):
    key = "data.apply_chat_template_kwargs"
    assert text_of(load(toy, toy.data, choosy, f"{key}.enable_thinking=false")[0]).endswith("!")
    for name in ("enable_thinkng", "thinking"):  # the template sets the second one itself
        with pytest.raises(ConfigError, match=f"{key}.{name}: .*Did you mean enable_thinking"):
            load(toy, toy.data, choosy, f"{key}.{name}=false")
    base = tiny.save(tmp_path / "base", words=tiny.tokenizer(template=None))
    with pytest.raises(ConfigError, match=f"{key}: the model has no chat template"):
        load(toy, toy.data, f"model.path={base} {key}.enable_thinking=false")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.reward_fn_key=sorce", "no row has a column sorce.*Did you mean source"),
        ("data.reward_fn_key=meta.knd", "no row has a column meta.knd"),
        ("data.image_key=pictures", "no row has a column pictures"),
        ("data.prompt_key=qestion", "Did you mean question"),  # GSM8K's columns need no setting
        ("data.answer_key=anser", "Did you mean answer"),
    ],
)
def test_a_key_that_names_no_column_is_refused(toy, tmp_path, setting, words):
    train = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "x", "answer": "#### 1"}])
    row = {"question": "y", "answer": "#### 2", "source": "toy", "Meta": {"kind": "toy"}}
    val = f"data.val_files={tiny.write_rows(tmp_path / 'b.jsonl', [row])}"
    with pytest.raises(ConfigError, match=f"{setting.split('=')[0]}: .*{words}"):
        load(toy, train, val if "answer" not in setting else "", setting)
    assert load(toy, train, val, "data.reward_fn_key=meta.kind")  # one split's column is enough


def test_a_system_prompt_that_no_row_gets_is_refused(toy, tmp_path):
    rows = [tiny.row(chat("system", "user"))]
    with pytest.raises(ConfigError, match="data.system_prompt .* every row has one"):
        load(toy, tiny.write_rows(tmp_path / "a.jsonl", rows), "data.system_prompt=be")
    mixed = tiny.write_rows(tmp_path / "a.jsonl", [*rows, tiny.row("x")])
    prompts = load(toy, mixed, "data.system_prompt=be")
    assert [prompt.messages[0]["content"] for prompt in prompts] == ["0", "be"]


def test_a_data_set_in_python(toy, tmp_path):
    (tmp_path / "data.py").write_text(
        "class Words(list):\n"
        "    def __init__(self, data_files, tokenizer, config):\n"
        "        super().__init__({'prompt': word} for word in data_files)\n"
    )
    prompts = load(
        toy, "[up,down]", f"data.custom_cls.path={tmp_path}/data.py data.custom_cls.name=Words"
    )
    assert [prompt.messages[0]["content"] for prompt in prompts] == ["up", "down"]


def test_a_hub_id_picks_its_config_and_splits(toy, monkeypatch):
    def hub(name, config):
        assert (name, config) == ("openai/gsm8k", "main")
        return {
            split: datasets.Dataset.from_list([{"question": split, "answer": "so\n#### 1,000"}])
            for split in ("train", "test")
        }

    monkeypatch.setattr(datasets, "load_dataset", hub)
    setup = toy.prepare(SMALL, RULES, "data.train_files=openai/gsm8k data.val_files=openai/gsm8k")
    (train,), (val,) = setup.prompts.take([0]), setup.val_prompts.take([0])
    assert train.messages[0]["content"] == f"train {data.GSM8K_INSTRUCTION}"
    assert (val.messages[0]["content"][:4], val.ground_truth) == ("test", "1000")
    assert load(toy, "openai/gsm8k:main:test")[0].messages == val.messages
    with pytest.raises(ConfigError, match="cannot be loaded as a hub data set"):
        load(toy, "someone/else")


def test_gsm8k_as_published(toy, gsm8k):
    files = f"data.train_files={gsm8k}/train.jsonl data.val_files={gsm8k}/test.jsonl"
    setup = toy.prepare(
        RULES, files, "data.max_prompt_length=500 data.truncation=left data.val_max_samples=9"
    )
    assert (len(setup.prompts), len(setup.val_prompts)) == (7473, 9)
    truths = [truth for (truth,) in setup.prompts.cache.columns("ground_truth")]
    assert truths[0] == "72" and all(re.fullmatch(r"-?\d+", truth) for truth in truths)


@pytest.mark.parametrize("name", tasks.TASKS)
def test_built_in_tasks_validate_on_unseen_prompts(name):
    train, val = (
        {str(row["prompt"]) for row in tasks.TASKS[name](split)} for split in ("train", "val")
    )
    assert len(val) == (48 if name == "builtin:questions" else 128)
    assert len(train) > 128 and not train & val


@functools.cache
def byte_level_tokenizer():
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(["naïve café, 日本語 🙂\n\tand more"] * 2, show_progress=False)
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=made._tokenizer, eos_token="<e>")
    words.add_tokens(["<tool_call>", " two words", "é!", "語é"])
    return words


@given(st.lists(st.integers(0, 310), max_size=40), st.text(max_size=10))
def test_bytes_are_decoded_as_the_tokenizer_does_it(noise, text):
    """The rows hold broken characters, special and added tokens, and unknown ids."""
    words = byte_level_tokenizer()
    assert len(words) < 310
    rows = [noise, words(text)["input_ids"] + noise, list(range(len(words) + 2))]
    decoded = tokens.decode([torch.tensor(row, dtype=torch.int64) for row in rows], words)
    assert decoded == words.backend_tokenizer.decode_batch(rows)


def test_a_text_model_can_ignore_a_column_of_binary_media(toy, tmp_path):
    rows = [tiny.row("<image>", images=[{"bytes": b"\x89PNG"}])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with pytest.raises(ConfigError, match="row 1: column images holds media"):
        load(toy, tmp_path / "a.parquet")
    (prompt,) = load(toy, tmp_path / "a.parquet", "data.image_key=null")
    assert prompt.ids.min() >= 0
    assert Path(prompt.columns["images"][0]["bytes"]).read_bytes() == b"\x89PNG"
