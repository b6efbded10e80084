"""The address of an agent's episode, against the real openai client and against raw sockets."""

import asyncio
import copy
import http.client
import json
import random
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from picoverl.extensions.agents import address as address_module
from picoverl.extensions.agents.address import Address
from picoverl.extensions.agents.calls import BadRequest, Call, Reply
from picoverl.extensions.multi_turn.parsers import ToolCall

openai = pytest.importorskip("openai")

MAX_BYTES = 200_000
HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = Reply("abc123", "Hi ✓", "", [], "stop", 7, 3)
CALLS = [ToolCall("add", {"a": 1, "b": "é"}, "call1"), ToolCall("now", {}, "call2")]
FULL = Reply("def456", "Let me see.", "Two tools.", CALLS, "tool_calls", 20, 9)
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function", **FUNCTION}]
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
CHAT, RESPONSES = "chat/completions", "responses"
SMALLEST = {CHAT: {"messages": HELLO}, RESPONSES: {"input": HELLO}}


class Script:
    """Stands for the trainer: it keeps the calls, and answers with `reply` unless that is None."""

    def __init__(self):
        self.reply = PLAIN
        self.calls = []
        self.waiting = []
        self.too_long = 0

    def accept(self, call, is_connected):
        self.calls.append(call)
        if isinstance(self.reply, Exception):
            raise self.reply
        future = Future()
        if self.reply is None:
            self.waiting.append((future, is_connected, call))
        else:
            future.set_result(self.reply)
        return future

    def on_too_long(self):
        self.too_long += 1


@pytest.fixture(scope="module")
def address():
    address = Address("policy", MAX_BYTES)
    yield address
    address.close()


@pytest.fixture
def script(address, capfd):
    script = Script()
    with address.serving(script.accept, script.on_too_long) as script.url:
        yield script
    assert capfd.readouterr() == ("", "")


@pytest.fixture(scope="module")
def any_client():
    # Strict validation holds each reply and event to the client's own types.
    with openai.OpenAI(
        base_url="http://127.0.0.1", api_key="-", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture
def client(any_client, script):
    return any_client.with_options(base_url=script.url, timeout=30)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def connect(url, data):
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)
    connection.sendall(data)
    return connection


def request_bytes(url, route, body, headers=None, version="HTTP/1.1"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = f"Content-Length: {len(body)}" if headers is None else headers
    return f"POST {urlsplit(url).path}/{route} {version}\r\n{headers}\r\n\r\n".encode() + body


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


def post(url, route, body, headers=None):
    with connect(url, request_bytes(url, route, body, headers)) as connection:
        status, text = read_reply(connection)
    return status, json.loads(text)


def chat(client, streams, **request):
    if not streams:
        return client.chat.completions.create(model="any", **request)
    options = {"include_usage": True}
    with client.chat.completions.stream(model="any", stream_options=options, **request) as stream:
        return stream.get_final_completion()


def respond(client, streams, **request):
    if not streams:
        return client.responses.create(model="any", **request)
    with client.responses.stream(model="any", **request) as stream:
        return stream.get_final_response()


# What is honoured


@pytest.mark.parametrize("streams", [False, True])
def test_a_chat_completion(client, script, streams):
    script.reply = FULL
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    limits = {"max_tokens": 9, "max_completion_tokens": 12}
    completion = chat(client, streams, messages=messages, tools=CHAT_TOOLS, stop="END", **limits)

    system = {"role": "system", "content": "Be brief."}
    assert script.calls == [Call([system, *HELLO], CHAT_TOOLS, stop=("END",), max_tokens=9)]
    (choice,) = completion.choices
    assert (completion.id, completion.model) == ("chatcmpl-def456", "policy")
    assert choice.finish_reason == "tool_calls"
    assert (choice.message.content, choice.message.reasoning_content) == (
        "Let me see.",
        "Two tools.",
    )
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    assert calls == [("call1", "add", '{"a": 1, "b": "é"}'), ("call2", "now", "{}")]
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (20, 9, 29)


@pytest.mark.parametrize("streams", [False, True])
def test_a_response(client, script, streams):
    script.reply = FULL
    request = {"instructions": "Be brief.", "tools": RESPONSE_TOOLS, "max_output_tokens": 9}
    response = respond(client, streams, input="Hello", **request)

    system = {"role": "system", "content": "Be brief."}
    assert script.calls == [Call([system, *HELLO], CHAT_TOOLS, max_tokens=9)]
    assert (response.id, response.status) == ("resp_def456", "completed")
    assert response.output_text == "Let me see."
    reasoning, _, *calls = response.output
    assert reasoning.content[0].text == "Two tools."
    calls = [(call.call_id, call.name, call.arguments) for call in calls]
    assert calls == [("call1", "add", '{"a": 1, "b": "é"}'), ("call2", "now", "{}")]
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (20, 9, 29)


def test_the_deltas_of_a_response_add_up_to_it(client, script):
    script.reply = FULL
    events = list(client.responses.create(model="any", input="Hello", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [(e.type, e.output_index, e.delta) for e in events if e.type.endswith(".delta")]
    assert deltas == [
        ("response.reasoning_text.delta", 0, "Two tools."),
        ("response.output_text.delta", 1, "Let me see."),
        ("response.function_call_arguments.delta", 2, '{"a": 1, "b": "é"}'),
        ("response.function_call_arguments.delta", 3, "{}"),
    ]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output


def test_a_reply_that_is_cut_off_says_so(client, script):
    script.reply = replace(PLAIN, finish_reason="length")
    chunks = list(client.chat.completions.create(model="any", messages=HELLO, stream=True))
    assert chunks[-1].choices[0].finish_reason == "length"  # and no chunk of usage follows
    response = respond(client, False, input="Hello")
    assert (response.status, response.output_text) == ("incomplete", PLAIN.content)
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("content", ["", "Text."])
@pytest.mark.parametrize("reasoning", ["", "Thought."])
@pytest.mark.parametrize("calls", [[], CALLS])
def test_both_apis_pass_a_reply_back_alike(client, script, streams, content, reasoning, calls):
    script.reply = replace(FULL, content=content, reasoning=reasoning, tool_calls=calls)
    messages, items, expected = list(HELLO), list(HELLO), list(HELLO)
    for _ in range(2):
        messages.append(chat(client, streams, messages=messages).choices[0].message)
        items += respond(client, streams, input=items).output
        expected.append({"role": "assistant", "content": content})
        if reasoning:
            expected[-1]["reasoning_content"] = reasoning
        for name, arguments, call_id in calls:
            function = {"name": name, "arguments": arguments}
            call = {"id": call_id, "type": "function", "function": function}
            expected[-1].setdefault("tool_calls", []).append(call)
        for call in calls:
            result = {"role": "tool", "content": "3", "tool_call_id": call.id}
            messages.append(result)
            expected.append(result)
            items.append({"type": "function_call_output", "call_id": call.id, "output": "3"})
    chat(client, streams, messages=messages)
    respond(client, streams, input=items)
    assert script.calls[-2].messages == expected
    assert json.dumps(script.calls[-1].messages) == json.dumps(script.calls[-2].messages)


def test_half_a_character_is_replaced_both_ways(client, script):
    script.reply = replace(FULL, tool_calls=[ToolCall("add", {"a": "\ud800"}, "call1")])
    message = chat(client, False, messages=HELLO).choices[0].message
    chat(client, False, messages=[message])
    assert script.calls[-1].messages[0]["tool_calls"][0]["function"]["arguments"] == {"a": "\ufffd"}
    post(script.url, CHAT, {"messages": [{"role": "user", "content": "a\udc00😀"}]})
    assert script.calls[-1].messages[0]["content"] == "a\ufffd😀"


# What is overruled or refused


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_fields_without_an_effect_are_listed_unless_neutral(script, route):
    neutral = {"top_p": 1, "presence_penalty": 0, "seed": None, "logit_bias": {}, "n": 1}
    harmless = {"user": "me", "store": True, "metadata": {"a": "b"}, "tool_choice": "none"}
    assert post(script.url, route, SMALLEST[route] | neutral | harmless)[0] == 200
    assert script.calls[-1] == Call(HELLO, reads_tool_calls=False)

    asked = {"temperature": 0, "top_p": 0.5, "seed": 0, "frequency_penalty": 1, "top_k": 5}
    asked |= {"logit_bias": {"1": 2}, "logprobs": True, "parallel_tool_calls": False}
    for choice in ("required", {"type": "function", "name": "add"}):
        assert post(script.url, route, SMALLEST[route] | asked | {"tool_choice": choice})[0] == 200
        assert script.calls[-1] == Call(HELLO, overruled=(*asked, "tool_choice"))


def with_arguments(arguments):
    call = {"id": "1", "function": {"name": "add", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


ARGUMENTS = "messages[0].tool_calls[0].function.arguments"


@pytest.mark.parametrize(
    ("route", "change", "param"),
    [
        (CHAT, {"n": 2}, "n"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format.type"),
        (CHAT, {"messages": PICTURE}, "messages[0].content[0].type"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "narrator"}]}, "messages[0].role"),
        (CHAT, with_arguments("[1]"), ARGUMENTS),
        (CHAT, with_arguments("{"), ARGUMENTS),
        (CHAT, with_arguments("[" * 50_000), ARGUMENTS),
        (CHAT, {"metadata": json.loads("[" * 100 + "]" * 100)}, "metadata"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"functions": [FUNCTION]}, "functions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        (RESPONSES, {"input": PICTURE}, "input[0].content[0].type"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.type"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ],
)
def test_a_refusal_names_the_field(script, route, change, param):
    status, body = post(script.url, route, SMALLEST[route] | change)
    assert (status, body["error"]["param"]) == (400, param)
    assert f"`{param}`" in body["error"]["message"]
    assert not script.calls


def test_the_trainers_refusal_reaches_the_program(client, script):
    script.reply = BadRequest("messages", "Too long.", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError, match="Too long") as raised:
        chat(client, True, messages=HELLO)
    assert (raised.value.param, raised.value.code) == ("messages", "context_length_exceeded")


def test_a_huge_body_is_refused_unread_as_too_long(client, script):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, False, messages=[{"role": "user", "content": "x" * 20_000_000}])
    assert raised.value.code == "context_length_exceeded"
    assert post(script.url, CHAT, b"", f"Content-Length: {MAX_BYTES + 1}")[0] == 400
    assert post(script.url, CHAT, b" " * 20_000_000)[0] == 400  # it reads only after sending all
    assert (script.too_long, script.calls) == (3, [])
    assert chat(client, False, messages=HELLO).choices[0].message.content == PLAIN.content


def test_the_routes(address, client, script):
    assert [model.id for model in client.models.list()] == ["policy"]
    status, body = post(script.url, "messages", SMALLEST[CHAT])
    assert status == 404 and "chat/completions" in body["error"]["message"]
    assert post(script.url, "embeddings", {})[0] == 404

    other = Script()
    with address.serving(other.accept) as url:
        assert post(url, CHAT, SMALLEST[CHAT])[0] == 200
    assert (len(other.calls), len(script.calls)) == (1, 0)
    assert post(url, CHAT, SMALLEST[CHAT])[0] == 404
    assert post(url, CHAT, b"", "Content-Length: 100")[0] == 404  # without waiting for the body


# Malformed requests

BODY = json.dumps(SMALLEST[CHAT]).encode()
CHUNKED = "Transfer-Encoding: chunked"


def test_a_chunked_body_is_read(script):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (BODY[:20], BODY[20:], b""))
    with connect(script.url, b"") as connection:
        for _ in range(2):
            connection.sendall(request_bytes(script.url, CHAT, chunks, CHUNKED))
            assert read_reply(connection)[0] == 200
    assert script.calls == [Call(HELLO)] * 2


@pytest.mark.parametrize(
    ("headers", "body", "words"),
    [
        (None, b"{", "JSON"),
        (None, b"[]", "JSON"),
        (None, b'{"a": "\xff"}', "JSON"),
        (None, b"[" * 100_000, "JSON"),
        (None, b'{"n": ' + b"1" * 10_000 + b"}", "JSON"),
        ("Content-Length: -1", BODY, "Content-Length"),
        ("Content-Length: ten", BODY, "Content-Length"),
        ("Content-Length: 1\r\nContent-Length: 2", BODY, "Content-Length"),
        ("Transfer-Encoding: gzip", BODY, "Transfer-Encoding"),
        (CHUNKED, BODY + b"\r\n", "no size"),
        (CHUNKED, b"2\r\n" + BODY, "no end"),
        (CHUNKED, b"ffffff\r\n", "context length"),
    ],
    ids=range(12),
)
def test_a_malformed_body_is_refused(script, headers, body, words):
    status, reply = post(script.url, CHAT, body, headers)
    assert status == 400 and words in reply["error"]["message"]


@pytest.mark.parametrize("line", ["nonsense", "PUT / HTTP/1.1", "GET / HTTP/9.9"])
def test_a_malformed_first_line_is_refused(script, line):
    with connect(script.url, f"{line}\r\n\r\n".encode()) as connection:
        assert read_reply(connection)[0] == 400


def test_a_body_that_never_comes_is_given_up(script, monkeypatch):
    monkeypatch.setattr(address_module, "SILENCE_SECONDS", 1)
    status, reply = post(script.url, CHAT, BODY, "Content-Length: 1000")
    assert status == 400 and "Content-Length" in reply["error"]["message"]


def places(value):
    """Yield each container in some JSON with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_any_damaged_request_is_served_in_form_or_refused(script, route):
    script.reply = FULL
    reply = post(script.url, route, SMALLEST[route])[1]
    if route == CHAT:
        result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "3"}]}
        valid = {"messages": [*HELLO, reply["choices"][0]["message"], result], "stop": ["x"]}
        valid |= {"tools": CHAT_TOOLS, "max_tokens": 5, "response_format": {"type": "text"}}
    else:
        result = {"type": "function_call_output", "call_id": "1", "output": "3"}
        valid = {"input": [*HELLO, *reply["output"], result], "instructions": "Be brief."}
        valid |= {"tools": RESPONSE_TOOLS, "max_output_tokens": 5, "reasoning": {"effort": "low"}}
    valid |= {"tool_choice": "auto", "stream": False, "stream_options": {"include_usage": True}}
    junk = [None, True, -1, 10**30, 0.5, float("nan"), "", "\ud800", "user", '{"a": "\\ud800"}']
    junk += [[], [None], [[]], {}, {"type": []}, {"\udc00": 1}, json.loads("[" * 80 + "]" * 80)]

    generator = random.Random(0)
    statuses = []
    with connect(script.url, b"") as connection:
        for _ in range(600):
            request = copy.deepcopy(valid)
            for _ in range(generator.randint(1, 2)):
                container, key = generator.choice(list(places(request)))
                if generator.random() < 0.2:
                    del container[key]
                else:
                    container[key] = copy.deepcopy(generator.choice(junk))
            connection.sendall(request_bytes(script.url, route, request))
            status, body = read_reply(connection)
            statuses.append(status)
            if status != 200:
                error = json.loads(body)["error"]
                assert status == 400 and f"`{error['param']}`" in error["message"], request
    assert min(statuses.count(200), statuses.count(400)) > 100

    for call in script.calls:
        json.dumps(vars(call), ensure_ascii=False).encode()
        assert call.messages and (call.max_tokens is None or call.max_tokens >= 1)
        assert all(isinstance(text, str) and text for text in call.stop)
        assert all(isinstance(tool["function"]["name"], str) for tool in call.tools)
        for message in call.messages:
            assert message["role"] in ("system", "user", "assistant", "tool")
            assert isinstance(message["content"] + message.get("reasoning_content", ""), str)
            for tool_call in message.get("tool_calls", []):
                assert isinstance(tool_call["function"]["arguments"], dict)


# Waiting


@pytest.mark.slow
def test_a_crowd_waits_beyond_its_timeout_and_each_gets_its_own_reply(script):
    script.reply = None
    crowd = 300

    async def ask(client, index):
        messages = [{"role": "user", "content": str(index)}]
        if index % 2:
            completion = await client.chat.completions.create(model="any", messages=messages)
            return completion.choices[0].message.content
        async with client.responses.stream(model="any", input=messages) as stream:
            return (await stream.get_final_response()).output_text

    async def main():
        async with openai.AsyncOpenAI(base_url=script.url, api_key="-", max_retries=0) as client:
            impatient = client.with_options(timeout=openai.Timeout(30, read=1))
            tasks = [asyncio.create_task(ask(client, index)) for index in range(crowd - 2)]
            await asyncio.to_thread(until, lambda: len(script.waiting) == crowd - 2)
            tasks += [asyncio.create_task(ask(impatient, index)) for index in (-2, -1)]
            await asyncio.to_thread(until, lambda: len(script.waiting) == crowd)
            await asyncio.sleep(1.3)
            for future, is_connected, call in reversed(script.waiting):
                assert is_connected()
                future.set_result(replace(PLAIN, content=call.messages[0]["content"]))
            return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [str(index) for index in [*range(crowd - 2), -2, -1]]


@pytest.mark.parametrize("streams", [False, True])
def test_the_client_reads_past_the_bytes_that_keep_it_waiting(client, script, streams):
    script.reply = None

    def answer_late():
        until(lambda: script.waiting)
        time.sleep(1.5 * address_module.HEARTBEAT_SECONDS)
        script.waiting[0][0].set_result(PLAIN)

    threading.Thread(target=answer_late).start()
    assert chat(client, streams, messages=HELLO).choices[0].message.content == PLAIN.content


@pytest.mark.parametrize("version", ["HTTP/1.0", "HTTP/1.1"])
def test_a_late_reply_is_whole_and_the_connection_serves_on(script, version):
    script.reply = None
    with connect(script.url, request_bytes(script.url, CHAT, BODY, version=version)) as connection:
        connection.recv(1, socket.MSG_PEEK)  # the status has come
        script.waiting[0][0].set_result(PLAIN)
        assert json.loads(read_reply(connection)[1])["id"] == "chatcmpl-abc123"
        if version == "HTTP/1.1":
            connection.sendall(request_bytes(script.url, CHAT, b"{"))
            assert read_reply(connection)[0] == 400


def test_the_trainer_sees_a_client_hang_up(script):
    script.reply = None
    with connect(script.url, request_bytes(script.url, CHAT, BODY)):
        until(lambda: script.waiting)
        ((_, is_connected, _),) = script.waiting
        assert is_connected()
    until(lambda: not is_connected())


@pytest.mark.parametrize("end", ["cancel", "leave the block"])
def test_a_call_that_is_dropped_breaks_the_reply(address, end):
    script = Script()
    script.reply = None
    with address.serving(script.accept) as url:
        connection = connect(url, request_bytes(url, CHAT, BODY))
        connection.recv(1, socket.MSG_PEEK)
        if end == "cancel":
            script.waiting[0][0].cancel()
            until(lambda: not script.waiting[0][1]())
    with connection, pytest.raises(http.client.IncompleteRead):
        read_reply(connection)


def test_closing_ends_every_thread():
    before = set(threading.enumerate())
    address = Address("policy", MAX_BYTES)
    with address.serving(Script().accept) as url:
        connection = connect(url, request_bytes(url, CHAT, BODY))
        assert read_reply(connection)[0] == 200
    (accepted,) = address._server.connections
    assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    address.close()
    until(lambda: set(threading.enumerate()) <= before)
    connection.close()
