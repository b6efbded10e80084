"""Each common form of a row gives the tokens of the plain form, and no part of a row is lost."""

import json

import conversations
import datasets
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from picoverl.errors import ConfigError
from picoverl.extensions.conversations import forms, messages
from picoverl.extensions.sft.encoding import is_wanted
from picoverl.prompts import checks, rows

# It knows four roles, and writes tools and calls with tojson, as Qwen2.5's does.
TOOL_TEMPLATE = """{% if tools %}[{{ tools | tojson }}]{% endif %}
{%- for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}
{{- '<|im_start|>' ~ m.role ~ ' ' ~ m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }})
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant {{ '!' if enable_thinking == false }}
{%- endif %}"""
TAKES_TEXT = TOOL_TEMPLATE.replace("arguments | tojson", "arguments + ''")
TAKES_OBJECT = TOOL_TEMPLATE.replace("arguments | tojson", "arguments.items() | list")
WRITES_IDS = TOOL_TEMPLATE.replace("call.function.name", "call.id").replace(
    "m.content }}", "m.content ~ m.tool_call_id }}"
)

FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"properties": {"a": {}, "b": {}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": {"a": 19, "b": 23}}
CALL_AS_TEXT = {"name": "add", "arguments": '{"a":19,"b":23}'}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def share(role, value):
    return {"from": role, "value": value}


@pytest.fixture
def load(toy, tmp_path):
    """Return a function that prepares a run on one row, and returns that row's text."""

    def text_of(row, *changes, template=TOOL_TEMPLATE, suffix="jsonl"):
        folder = toy.root / "templates" / str(abs(hash(template)))
        tokenizer = conversations.byte_tokenizer(template)
        if not folder.exists():
            tiny.save(folder, tiny.model(vocab_size=len(tokenizer)), tokenizer)
        file = tmp_path / f"rows.{suffix}"
        if suffix == "jsonl":
            tiny.write_rows(file, [row] * 4)
        else:
            getattr(datasets.Dataset.from_list([row] * 4), f"to_{suffix}")(file)
        job = f"model.path={folder} data.train_files={file} data.max_prompt_length=480"
        (prompt,) = toy.prepare(job, *changes).prompts.take([0])
        return tokenizer.decode(prompt.ids).replace("<|im_start|>", "^").replace("<|im_end|>", "$")

    return text_of


SYSTEM, QUESTION, ANSWER = (
    say("system", "Be brief."),
    say("user", "Add\n\n1, 2"),
    say("assistant", "3"),
)
FORMS = {
    "conversations": {
        "conversations": [share("human", "Add\n\n1, 2"), share("gpt", "3")],
        "system": "Be brief.",
    },
    "output": {"instruction": "Add", "input": "1, 2", "output": 3, "system": "Be brief."},
    "instruction": {
        "instruction": "Add\n\n1, 2",
        "input": "",
        "output": "3",
        "system": "Be brief.",
    },
    "completion": {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
    "prompt": {"prompt": "Add\n\n1, 2", "completion": "3", "system": "Be brief."},
    "messages": {
        "messages": [
            say("developer", [{"type": "input_text", "text": "Be brief."}]),
            say("User", "Add\n\n1, 2"),
            say("assistant", [{"type": "text", "text": "3"}], tool_calls=[], refusal=None),
        ]
    },
}


@pytest.mark.parametrize("key", FORMS)
def test_each_form_gives_the_tokens_of_the_plain_form(load, key):
    expected = "^system Be brief.$^user Add\n\n1, 2$^assistant 3$"
    assert load(FORMS[key], f"data.messages_key={key}") == expected
    assert load(FORMS[key], "data.messages_key=messages") == expected


def test_a_prompt_may_be_in_those_forms_too(load):
    expected = "^system Be brief.$^user Add\n\n1, 2$^assistant "
    assert load(FORMS["output"]) == load(FORMS["output"], "data.prompt_key=instruction") == expected
    assert (
        load({"prompt": [share("system", "Be brief."), share("human", "Add\n\n1, 2")]}) == expected
    )
    assert load({"prompt": "Add\n\n1, 2", "system": "Be brief."}) == expected


def test_only_the_completion_of_a_prompt_is_learnt():
    row = {"prompt": [QUESTION, ANSWER, QUESTION], "completion": "3"}
    assert list(map(is_wanted, forms.conversation(row, "completion", "prompt", None))) == [
        0,
        0,
        0,
        1,
    ]


LOOKS_LIKE_MESSAGES = '[{"role": "Hamlet"}]'


@pytest.mark.parametrize(
    ("row", "key", "expected"),
    [
        ({"prompt": [say("user", "q")], "chosen": [ANSWER]}, "chosen", ["q", "3"]),
        ({"prompt": "q", "response": "3", "output": "4"}, "response", ["q", "3"]),
        ({"question": "q", "answer": 3}, "answer", ["q", "3"]),
        ({"prompt": "a copy", "messages": [say("user", "q"), ANSWER]}, "messages", ["q", "3"]),
        ({"instruction": "q", "output": LOOKS_LIKE_MESSAGES}, "output", ["q", LOOKS_LIKE_MESSAGES]),
    ],
)
def test_an_answer_follows_its_prompt(row, key, expected):
    chat = forms.conversation(row, key, "prompt", None)
    assert chat == [say("user", expected[0]), say("assistant", expected[1])]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input": "q", "output": "3"}, "only an answer.*data.prompt_key"),
        ({"prompt": "q", "completion": "3", "label": "False"}, "label is false"),
        ({"messages": [QUESTION, ANSWER], "kto_tag": False}, "kto_tag is false"),
        ({"messages": [QUESTION, ANSWER], "loss_mask": [1]}, "for each message"),
    ],
)
def test_a_row_that_is_no_demonstration_is_refused(row, words):
    with pytest.raises(ValueError, match=words):
        forms.conversation(row, "messages", "prompt", None)


def test_a_row_may_exclude_turns_in_a_column():
    row = {"messages": [QUESTION, ANSWER] * 2, "step_loss_mask": [0, 0, 0, 1]}
    assert list(map(is_wanted, forms.conversation(row, "messages", "prompt", None))) == [0, 0, 0, 1]


WITH_CALL = {
    "messages": [
        say("user", "q"),
        say(
            "assistant",
            None,
            tool_calls=[{"id": "x", "type": "function", "function": CALL_AS_TEXT}],
        ),
        say("tool", "42", tool_call_id="x"),
        say("assistant", "42"),
    ],
    "tools": TOOLS,
}
WITH_CALL_TEXT = (
    f'[{json.dumps(TOOLS)}]^user q$^assistant add({{"a": 19, "b": 23}})$^tool 42$^assistant 42$'
)


def test_tools_and_calls_are_read_as_each_source_stores_them(load):
    sft = "data.messages_key=messages"
    sharegpt = [("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "42")]
    legacy = [say("user", "q"), {"role": "assistant", "function_call": CALL}, say("function", 42)]
    for row in [
        WITH_CALL,
        {
            "conversations": [share(*turn) for turn in [*sharegpt, ("gpt", "42")]],
            "tools": [FUNCTION],
        },
        {
            "messages": [*legacy, say("assistant", "42")],
            "functions": json.dumps([json.dumps(FUNCTION)]),
        },
    ]:
        assert load(row, sft) == WITH_CALL_TEXT
    as_text = {name: json.dumps(value) for name, value in WITH_CALL.items()}
    assert load(as_text, sft, suffix="csv") == WITH_CALL_TEXT
    assert load(WITH_CALL | {"tools": as_text["tools"]}, sft, suffix="parquet") == WITH_CALL_TEXT
    assert load(WITH_CALL, sft, "data.tools_key=null").startswith("^user q$")


def test_a_call_is_written_as_the_template_expects_it(load):
    sft = "data.messages_key=messages"
    assert load(WITH_CALL, sft, template=TAKES_TEXT) == WITH_CALL_TEXT
    assert "add([('a', 19), ('b', 23)])" in load(WITH_CALL, sft, template=TAKES_OBJECT)
    named = 'functions.add:0({"a": 19, "b": 23})$^tool 42functions.add:0$'
    assert named in load(WITH_CALL, sft, template=WRITES_IDS)


def test_replies_follow_the_order_of_their_calls_if_the_template_writes_no_ids(load):
    calls = say("assistant", "", tool_calls=[CALL | {"id": "a"}, CALL | {"id": "b"}])
    replies = [say("tool", "second", tool_call_id="b"), say("tool", "first", tool_call_id="a")]
    assert "^tool first$^tool second$" in load({"prompt": [QUESTION, calls, *replies]})


def test_a_prompt_shows_its_tools_and_takes_its_inputs_of_the_template(load):
    assert load({"prompt": WITH_CALL["messages"][:3], "tools": TOOLS}) == WITH_CALL_TEXT[:-3]
    for inputs in (
        {"enable_thinking": "False"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert load({"prompt": "q", **inputs}) == "^user q$^assistant !"
    assert load({"prompt": "q", "agent_name": "tool_agent"}) == "^user q$^assistant "
    assert load(WITH_CALL | {"agent_name": "swe"}, "data.messages_key=messages") == WITH_CALL_TEXT


EARLIER_REASONING = {"prompt": [QUESTION, say("assistant", "<think>hm</think>3"), QUESTION]}
BAD_CALL = say("assistant", "", tool_calls=[{"name": "add", "arguments": '{"a": '}])


@pytest.mark.parametrize(
    ("row", "template", "words"),
    [
        ({"prompt": "q", "tools": TOOLS}, conversations.CHATML, "leaves out the tool add"),
        (
            {"prompt": "q", "tools": [{"name": "add", "parameters": {"term": {"type": "int"}}}]},
            TOOL_TEMPLATE.replace("tools | tojson", "tools[0].function.name"),
            "leaves out the tool add",
        ),
        ({"prompt": "q", "tools": ["add"]}, TOOL_TEMPLATE, "data.tools_key=null"),
        (
            {"prompt": "q", "enable_thinking": 1},
            conversations.CHATML,
            "never reads the row's enable",
        ),
        (
            {"prompt": "q", "chat_template_kwargs": {"chat_template": "x"}},
            TOOL_TEMPLATE,
            "never reads the row's chat_template",
        ),
        ({"prompt": "q", "agent_name": "swe"}, TOOL_TEMPLATE, "agent_name is 'swe'"),
        ({"prompt": WITH_CALL["messages"][:3]}, conversations.CHATML, "out call 1 of message 2"),
        (
            {"prompt": WITH_CALL["messages"][:3]},
            TOOL_TEMPLATE.replace("call.function.arguments | tojson", "''"),
            "the arguments of call 1",
        ),
        ({"prompt": [QUESTION | {"role": "judge"}, QUESTION]}, TOOL_TEMPLATE, "out message 1"),
        ({"prompt": [QUESTION | {"tools": TOOLS}]}, TOOL_TEMPLATE, "the field tools of message 1"),
        ({"prompt": [QUESTION, BAD_CALL]}, TOOL_TEMPLATE, "Message 2 has a call with arguments"),
        ({"prompt": [say("user", [{"type": "file"}])]}, TOOL_TEMPLATE, "Message 1 has a part"),
        (EARLIER_REASONING, conversations.QWEN3, "the reasoning of message 2.*drop_earlier"),
    ],
)
def test_a_part_that_would_be_lost_is_named(load, row, template, words):
    with pytest.raises(ConfigError, match=f"rows.jsonl, row 1: .*{words}"):
        load(row, template=template)


def test_earlier_reasoning_is_dropped_on_request(load):
    text = load(EARLIER_REASONING, "data.drop_earlier_reasoning=true", template=conversations.QWEN3)
    assert "^assistant\n3$" in text


TEXTS = st.text(min_size=1).filter(str.strip)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(TEXTS, st.dictionaries(st.text(), VALUES, max_size=3))
def test_any_arguments_survive_and_escaping_is_not_taken_for_loss(text, arguments):
    call = {"name": "f", "arguments": json.dumps(arguments)}
    written = [say("user", "q"), say("assistant", text, tool_calls=[call]), say("tool", text)]
    chat = rows.as_messages(written, "prompt", None, None)
    assert chat[1]["tool_calls"][0]["function"]["arguments"] == arguments
    assert list(map(messages.in_plain_form, chat)) == chat
    rendered = checks.PromptRenderer(ESCAPING, False, []).text(chat, {})
    assert json.dumps(arguments, ensure_ascii=False) in rendered


ESCAPING = conversations.byte_tokenizer(
    TOOL_TEMPLATE.replace("m.content", "m.content | trim | tojson")
)
