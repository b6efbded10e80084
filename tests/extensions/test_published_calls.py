"""Tool calls and their replies, under the chat templates that models publish."""

import importlib.metadata
import json
import random
import re

import published
import pytest
import tiny
from conversations import GAME, KEY, TOOLS, byte_tokenizer, call, heard

from picoverl.errors import ConfigError
from picoverl.extensions.multi_turn.chat import Chat
from picoverl.extensions.multi_turn.parsers import Unquoted
from picoverl.extensions.multi_turn.syntaxes import SYNTAXES, calls_in, syntax_described_in
from picoverl.prompts import tokens

QUESTION = {"role": "user", "content": "Hi"}

# trl has no template of these families, so each is a small one that writes the same text.
EACH = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
NINE = "{{ raise_exception('nine') if c.id | length != 9 }}"
MISTRAL = (
    EACH + "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
    "[TOOL_RESULTS]REPLY[/TOOL_RESULTS]{% else %}{{ m.content }}CALLS{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
OWN_TEMPLATES = {
    "mistral_list": MISTRAL.replace(
        "REPLY", '{"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}'
    ).replace(
        "CALLS",
        "{% for c in m.tool_calls %}" + NINE + "{{ '[TOOL_CALLS] [' if loop.first }}"
        "{{ dict(c.function, id=c.id) | tojson }}{{ ']' if loop.last else ', ' }}{% endfor %}",
    ),
    "mistral_ids": MISTRAL.replace(
        "REPLY", "{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}"
    ).replace(
        "CALLS",
        "{% for c in m.tool_calls %}" + NINE + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]"
        "{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    ),
    "kimi": (
        EACH + "<|im_start|>{{ m.name or m.role }}<|im_middle|>"
        "{{ '## Return of ' ~ m.tool_call_id ~ '\n' if m.role == 'tool' }}{{ m.content }}"
        "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
        "{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant<|im_middle|>{% endif %}"
    ),
}
FAMILIES = {  # a template of each, and its syntax
    "mistral_list": "mistral_json",
    "mistral_ids": "mistral",
    "kimi": "kimi",
    "mistral_medium_3_5": "mistral",
    "gemma4": "gemma4",
    "deepseek_r1_distill": "deepseek_v3",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv4_1_flash": "deepseek_v4",
    "lfm2_2_5_v4": "lfm2",
    "olmo3_instruct": "olmo3",
}
REFUSED = "inkling|muse_.*|gemma|mistral_v3"  # an unknown syntax, or no system message
STOPS = re.compile(  # the tokens at which the families' models stop
    r"<\|(im_end|eot_id|eot|end|call|observation|user|END_OF_TURN_TOKEN)\|>|<\|tool_response>"
    r"|<turn\|>|<｜end▁of▁sentence｜>|</assistant>|<end_of_turn>|<end_of_utterance>"
)


def template(name):
    return "{% set bos_token = '' %}" + (OWN_TEMPLATES.get(name) or published.template(name))


def all_names():
    try:
        files = importlib.metadata.files("trl")
    except importlib.metadata.PackageNotFoundError:
        return []
    names = [file.stem for file in files if file.match("trl/chat_templates/*.jinja")]
    return sorted(name for name in names if "_training" not in name)


def written(name, words, calls, replies=(), **options):
    """Return what the template writes after the question: these calls, and then these replies."""
    tool_calls, answers = [], []
    for index, (tool, arguments) in enumerate(calls):
        call_id = f"functions.{tool}:{index + 5}" if name == "kimi" else f"abcdefgh{index}"
        if name.startswith(("deepseekv3", "deepseek_r1")):
            arguments = json.dumps(arguments)
        function = {"name": tool, "arguments": arguments}
        tool_calls.append({"type": "function", "id": call_id, "function": function})
        answers.append({"role": "tool", "name": tool, "tool_call_id": call_id})
    content = None if name.startswith(("deepseek_r1", "deepseekv3_v3")) else ""
    messages = [QUESTION, {"role": "assistant", "content": content, "tool_calls": tool_calls}]
    messages += [answer | {"content": text} for answer, text in zip(answers, replies, strict=False)]
    text = tokens.render(messages, words, {"add_generation_prompt": bool(replies), **options})
    return text.rpartition(QUESTION["content"])[2]


def converse(play, name, script):
    text = template(name)
    stops = tuple(sorted({match[0] for match in STOPS.finditer(text)}))
    changes = f"{TOOLS} data.max_prompt_length=3000"
    return play(script, changes, text, [tiny.row("Hi")], stops=stops, special=stops)


def assert_is_heard_as_the_template_writes_it(play, name):
    words = byte_tokenizer(template(name))
    calls, replies = [("add", {"a": 19, "b": 23}), ("act", {"how": "so"})], ["42", "so"]
    if name.startswith(("llama3_", "gptoss")):  # these make one call a turn
        calls, replies = calls[:1], replies[:1]
    whole = written(name, words, calls, replies)
    turn = whole[: STOPS.search(whole, whole.index("23")).end()]
    batch = converse(play, name, ["</think>" + turn, "."])  # the template may have opened a block
    assert heard(batch) == replies
    assert play.words.decode(batch.response_ids[~batch.mask]) == whole.removeprefix(turn)


@pytest.mark.parametrize("name", ["kimi", "mistral_list", "gemma4", "deepseekv3"])
def test_calls_are_made_and_their_replies_are_in_the_templates_own_form(play, name):
    assert_is_heard_as_the_template_writes_it(play, name)


@pytest.mark.parametrize("ending", ["<|tool_response>", "<turn|>"])
def test_exactly_one_marker_opens_gemmas_reply(play, ending):
    said = "<|tool_call>call:add{a:19,b:23}<tool_call|>" + ending.removesuffix("<|tool_response>")
    batch = converse(play, "gemma4", [said.removesuffix(ending) + ending, "."])
    reply = '<|tool_response>response:add{value:<|"|>42<|"|>}<tool_response|>'
    assert play.words.decode(batch.response(0)).startswith(said + reply + ".")


def test_a_rows_thinking_mode_holds_after_a_reset_and_in_every_turn(play):
    changes = f"{TOOLS} {GAME} {KEY}.environment.name=Rewarding {KEY}.environment.call_reset=true"
    rows = [tiny.row("Hi") | {"enable_thinking": False}]
    batch = play([call("add", a=1, b=2), "."], changes, template("qwen3"), rows)
    empty_block = "<think>\n\n</think>\n\n"
    assert play.words.decode(batch.prompts[0].ids).endswith(
        f"Go.<|im_end|>\n<|im_start|>assistant\n{empty_block}"
    )
    assert play.words.decode(batch.response_ids[~batch.mask]).endswith(empty_block)


def test_a_row_that_is_shown_no_tools_calls_none(play):
    rows = [tiny.row("Hi") | {"agent_name": "single_turn_agent"}]
    assert heard(play([call("add", a=1, b=2), "."], rows=rows)) == []


def test_a_malformed_call_gets_a_reply_though_it_has_no_id(play):
    batch = converse(play, "kimi", ["<|tool_call_begin|>functions.add:0{", "."])
    between = play.words.decode(batch.response_ids[~batch.mask])
    assert "## Return of functions.unknown:0\nError: write a call as" in between


@pytest.mark.parametrize("name", [name for name in SYNTAXES if name != "gpt-oss"])
def test_the_form_that_the_model_is_shown_is_read(name):
    form = SYNTAXES[name].form
    assert syntax_described_in(form) == name
    said = form.replace('"name": ...', '"name": "f"').replace("{...}", '{"a": 1}')
    said = said.replace("NAME", "f").replace("KEY", "a")
    said = re.sub("VALUE|TEXT|NUMBER", "1", said)
    ((tool, arguments, _),) = calls_in(said, SYNTAXES[name])
    assert tool == "f" and str(arguments["a"]) == "1"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral_ids", *all_names()])
def test_every_template_has_its_calls_read_or_is_refused(play, name, capsys):
    if re.fullmatch(REFUSED, name):
        with pytest.raises(ConfigError, match=f"{KEY}.format"):
            converse(play, name, [])
        return
    try:
        writes_calls = "1923" in written(name, byte_tokenizer(template(name)), [("f", {"a": 1923})])
    except ValueError:
        writes_calls = False
    if writes_calls:
        assert_is_heard_as_the_template_writes_it(play, name)
    else:
        said = '<tool_call>{"name": "add", "arguments": {"a": 19, "b": 23}}</tool_call>'
        if name.startswith("lfm2"):
            said = "<|tool_call_start|>[add(a=19, b=23)]<|tool_call_end|>"
        batch = converse(play, name, [f"</think>{said}", "."])
        assert "42" in play.words.decode(batch.response_ids[~batch.mask])
        assert '"add"' in play.words.decode(batch.prompts[0].ids)
    assert "warning" not in capsys.readouterr().err


PIECES = [*"{}[](),:='\"\\\n\t é7", "</think>", "<think>", "```", "null", "[TOOL_CALLS]", "[ARGS]"]
PIECES += ["<tool_call|>", "<|tool_call_end|>", "<｜tool▁call▁end｜>", "</function_calls>"]


def any_value(rng, depth=0):
    values = [rng.randint(-99, 10**20), rng.uniform(-1, 1) * 1e-9, rng.random() < 0.5, None]
    values += ["".join(rng.choices(PIECES, k=rng.randrange(6)))] * 4
    if depth < 2:
        items = [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        values += [items, {f"key {index}": item for index, item in enumerate(items)}]
    return rng.choice(values)


@pytest.mark.parametrize(("name", "syntax"), FAMILIES.items())
def test_any_call_that_a_template_writes_is_read_back(name, syntax):
    words, rng = byte_tokenizer(template(name)), random.Random(name)
    assert Chat(words, [words.eos_token_id], {}).call_form.syntax == syntax
    for _ in range(40):
        calls = []
        for tool in rng.sample(["f", "get_time", "web.search-2"], rng.randint(1, 3)):
            calls.append(
                (tool, {key: any_value(rng) for key in rng.sample("abc", rng.randrange(4))})
            )
        text = written(name, words, calls)
        found = calls_in(text, SYNTAXES[syntax])
        assert [(tool, with_json_read(arguments)) for tool, arguments, _ in found] == calls
        cut = text[: rng.randrange(len(text))]  # a call that was cut off is never made in part
        assert all(read in found for read in filter(None, calls_in(cut, SYNTAXES[syntax])))


def with_json_read(arguments):
    """Read the arguments that a syntax leaves for their declared types to tell."""
    return {
        key: json.loads(value) if isinstance(value, Unquoted) else value
        for key, value in arguments.items()
    }
