"""Tool calls in each template's own syntax, and reasoning, which calls and earns nothing."""

import json
import typing

import pytest
import tiny
from conversations import CHATML, KEY, TOOLS, call, counts, heard
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

import config
from picoverl.errors import ConfigError
from picoverl.extensions.multi_turn.parsers import ToolCall
from picoverl.extensions.multi_turn.syntaxes import MAX_MALFORMED, SYNTAXES, calls_in

RULES = "reward.custom_reward_function.path=null"
TYPED = f"{KEY}.enable=true {KEY}.function_tool_path={ROOT}/tests/typed_tools.py"


def chatml(one_call, opener=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
        "{% set c = c.function %}" + one_call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opener + "{% endif %}"
    )


HERMES_CALL = "<tool_call>\n{{ c | tojson }}\n</tool_call>"
TEMPLATES = {
    "hermes": chatml(HERMES_CALL),
    "qwen3_coder": chatml(
        "<tool_call>\n<function={{ c.name }}>\n{% for k, x in c.arguments.items() %}"
        "<parameter={{ k }}>\n{{ x }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "llama3_json": chatml('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'),
    "glm": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ {'tool': '<|observation|>', 'user': '<|user|>'}.get(m.role, '<|assistant|>') }}"
        "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}"
        "{% for k, x in c.function.arguments.items() %}<arg_key>{{ k }}</arg_key>"
        "<arg_value>{{ x }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ),
    "gpt-oss": (  # a reply takes its tool's name from the call before it
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}assistant to=functions."
        "{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>"
        "{% elif m.role == 'tool' %}functions.{{ loop.previtem.tool_calls[0].function.name }}"
        "<|message|>{{ m.content }}<|end|>"
        "{% else %}{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
STOPS = {"glm": ("<|user|>", "<|observation|>"), "gpt-oss": ("<|call|>",)}
THINKING = chatml(HERMES_CALL, "<think>\n")


def written(syntax, name, **arguments):
    as_text = {k: x if isinstance(x, str) else json.dumps(x) for k, x in arguments.items()}
    if syntax == "qwen3_coder":
        body = "".join(f"<parameter={k}>\n{x}\n</parameter>\n" for k, x in as_text.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    if syntax == "glm":
        body = "".join(
            f"<arg_key>{k}</arg_key>\n<arg_value>{x}</arg_value>\n" for k, x in as_text.items()
        )
        return f"<tool_call>{name}\n{body}</tool_call>"
    if syntax == "gpt-oss":
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        return f"{header}{json.dumps(arguments)}<|call|>"
    if syntax == "llama3_json":
        return json.dumps({"name": name, "parameters": arguments})
    return call(name, **arguments)


def converse(play, syntax, script, changes=TOOLS):
    return play(script, changes, TEMPLATES[syntax], stops=STOPS.get(syntax, ()))


@pytest.mark.parametrize("syntax", TEMPLATES)
def test_the_template_chooses_the_syntax_and_a_malformed_call_is_told_its_form(play, syntax):
    good = written(syntax, "add", a=19, b=23)
    batch = converse(play, syntax, [good, good[: good.index("23")], '{"name": "Al", "age": 42}'])
    assert heard(batch) == ["42", f"Error: write a call as {SYNTAXES[syntax].form}."]
    assert counts(batch) == {"tool_calls": 1, "malformed_calls": 1}


@pytest.mark.parametrize("syntax", TEMPLATES)
def test_arguments_arrive_whole_and_of_their_declared_types(play, syntax):
    cases = [
        (["007", 7, 2.5, True, [1, 2], {"a": "b"}, 3, None], None),
        (['  if a < b:\n\t"</tool_call><think>"\n', -1, 0.0, False, None, None, "x", "1"], None),
        (
            [19, "007", 3, "True", "['1', 2.0]", "{'a': 1}", "x", '"q"'],
            ["19", 7, 3.0, True, [1, 2], {"a": "1"}, "x", '"q"'],
        ),
    ]
    names = ["text", "count", "share", "flag", "numbers", "table", "either", "note"]
    script = [written(syntax, "show", **dict(zip(names, x, strict=True))) for x, _ in cases]
    script += [written(syntax, "show", count=2.5), "Done."]
    batch = converse(play, syntax, script, f"{TYPED} data.max_response_length=2000")
    assert heard(batch)[:-1] == [repr(expected or sent) for sent, expected in cases]
    assert heard(batch)[-1] == "Error: TypeError: count must be of the type integer"


PIECES = ["<tool_call>", "</tool_call>", "<think>", "</think>", "</function>", "<parameter=a>"]
PIECES += ["<arg_key>", "{", "}", '"', "\n", " ", "\\", "é", '{"name"', "to=functions."]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@given(st.sampled_from(list(TEMPLATES)), texts, texts)
def test_any_text_survives_as_an_argument_and_none_upsets_the_reader(syntax, first, second):
    message = "Now. " + written(syntax, "f", a=first, b=second) + written(syntax, "g")
    expected = [ToolCall("f", {"a": first, "b": second}), ToolCall("g", {})]
    assert calls_in(message, SYNTAXES[syntax]) == expected
    assert set(calls_in(first + second, SYNTAXES[syntax])) <= {None}


def test_a_model_that_loops_is_not_read_again_for_each_round():
    looping = "<tool_call><function=f><parameter=a>" * 3000
    assert calls_in(looping, SYNTAXES["qwen3_coder"]) == [None] * MAX_MALFORMED


@pytest.mark.parametrize("ending", ["<|observation|>", "<|user|>", "<|im_end|>"])
def test_exactly_one_marker_opens_a_reply_where_no_token_closes_a_turn(play, ending):
    said = written("glm", "add", a=19, b=23)
    batch = play([said + ending, "."], TOOLS, TEMPLATES["glm"], stops=(*STOPS["glm"], ending))
    kept = ending.replace("<|observation|>", "")
    assert play.words.decode(batch.response(0)).startswith(f"{said}{kept}<|observation|>42<|ass")


def test_a_reply_to_gpt_oss_names_its_tool(play):
    batch = converse(play, "gpt-oss", [written("gpt-oss", "add", a=19, b=23), "."])
    between = play.words.decode(batch.response_ids[~batch.mask])
    assert between == "<|start|>functions.add<|message|>42<|end|><|start|>assistant"


def test_an_unknown_syntax_is_refused_and_the_setting_overrides_the_template(play):
    pythonic = chatml("[{{ c.name }}(**{{ c.arguments }})]")
    with pytest.raises(ConfigError, match=f"{KEY}.format"):
        play([], template=pythonic)
    for template in (pythonic, TEMPLATES["hermes"], CHATML):
        batch = play(
            [written("glm", "add", a=19, b=23), "."], f"{TOOLS} {KEY}.format=glm", template
        )
        assert heard(batch) == ["42"]
    assert SYNTAXES["glm"].form in play.words.decode(batch.prompts[0].ids)


def test_a_call_as_the_template_teaches_it_is_made_whatever_the_setting(play):
    script = [written(syntax, "add", a=19, b=23) for syntax in ("qwen3_coder", "hermes")]
    batch = converse(play, "qwen3_coder", [*script, "."], f"{TOOLS} {KEY}.format=hermes")
    assert heard(batch) == ["42", "42"]


def test_any_syntax_is_read_if_the_template_teaches_none(play):
    script = [written(syntax, "add", a=19, b=23) for syntax in TEMPLATES]
    unclosed = call("add", a=19, b=23).removesuffix("</tool_call>")
    script += [unclosed, written("llama3_json", "no_tool")]
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML
    batch = play(script, template=template)
    assert counts(batch) == {"tool_calls": len(TEMPLATES), "malformed_calls": 1}


@pytest.mark.parametrize("syntax", TEMPLATES)
def test_a_template_that_only_describes_its_syntax_is_understood(play, syntax):
    form = "namespace functions" if syntax == "gpt-oss" else SYNTAXES[syntax].form
    template = "{% if tools %}{% raw %}" + form + "{% endraw %}{% endif %}" + CHATML
    assert heard(play([written(syntax, "add", a=19, b=23), "."], template=template)) == ["42"]


WRONG, RIGHT = call("add", a=100, b=200), call("add", a=19, b=23)


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (CHATML, [f"<think>{WRONG}</think>{RIGHT}", f"<think>{WRONG}"]),
        (CHATML, [f"{WRONG}</think>{RIGHT}<think>{WRONG}</think>", "."]),
        (CHATML, [f"[THINK]<tool_call>{{[/THINK]{RIGHT}", "."]),
        (THINKING, [f"{WRONG}</think>{RIGHT}", WRONG]),
    ],
    ids=range(4),
)
def test_a_call_in_the_reasoning_is_not_made(play, template, script):
    batch = play(script, template=template)
    assert heard(batch) == ["42"] and counts(batch) == {"tool_calls": 1}
    assert play.words.decode(batch.response_ids[batch.mask]) == "<|im_end|>".join([*script, ""])


FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
NOT_THINKING = chatml("", "<think>\n\n</think>\n\n")
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@pytest.mark.parametrize(
    ("template", "prompt", "said", "answer"),
    [
        (CHATML, "Hi", r"<think>Maybe \boxed{7}.</think>The answer is 9.", 9),
        (CHATML, "Hi", r"<think>Maybe \boxed{7}. The answer is 9.", None),
        (THINKING, "Hi", r"Maybe \boxed{7}.</think>The answer is 9.", 9),
        (THINKING, "Hi", r"Maybe \boxed{7}.", None),
        (chatml("", "<think>Well,"), "Use <think> tags.", r" \boxed{7}.", None),
        (NOT_THINKING, "Hi", r"\boxed{7}", 7),
        (CHATML, "Start with <think>", r"\boxed{7}", 7),
        (PLAIN, "Start with <think> please", r"\boxed{7}", 7),
        (TEMPLATES["gpt-oss"], "Hi", rf"<|channel|>analysis<|message|>\boxed{{7}}{FINAL}9", 9),
        (TEMPLATES["gpt-oss"], "Hi", r"<|channel|>analysis<|message|>\boxed{7}", None),
    ],
    ids=range(10),
)
def test_reasoning_earns_nothing(play, template, prompt, said, answer):
    pytest.importorskip("math_verify")
    for truth, special in ((7, ()), (9, ("<think>", "</think>"))):
        batch = play([said], RULES, template, [tiny.row(prompt, truth, "math")], special=special)
        assert batch.scores == (truth == answer) and batch.mask.all()
        assert batch.score_parts["unparsable"] == (answer is None)


def test_each_turn_has_its_own_reasoning(play):
    for last, score in (("#### 42", 0), ("#### 7</think>#### 42", 1)):
        script, rows = [f"#### 42</think>{RIGHT}", last], [tiny.row("Hi", "42", "gsm8k")]
        assert play(script, f"{TOOLS} {RULES}", THINKING, rows).scores == score


def test_a_scorer_sees_the_models_special_tokens_but_not_its_stop_token(play, tmp_path):
    (tmp_path / "echo.py").write_text(
        "def compute_score(solution_str, ground_truth, **_):\n"
        "    assert solution_str == ground_truth, solution_str\n    return 1"
    )
    scorer, tags = (
        f"reward.custom_reward_function.path={tmp_path}/echo.py",
        ("<answer>", "</answer>"),
    )
    said = "<answer>7</answer>"
    for ending, changes in (("", ""), ("<|end|>", ""), ("", "data.max_response_length=3")):
        options = {"rows": [tiny.row("Hi", said)], "special": (*tags, "<|end|>")}
        assert play([said + ending], f"{scorer} {changes}", stops=("<|end|>",), **options).scores
    rows = [tiny.row("Hi", f"{RIGHT}\ntool\n42\nassistant\n{said}")]
    assert play([RIGHT, said], f"{TOOLS} {scorer}", rows=rows, special=tags).scores


def test_the_setting_offers_every_syntax():
    assert set(typing.get_args(config.CallSyntax)) == set(SYNTAXES)
