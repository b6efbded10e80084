"""A service's rate limit is waited out, whichever client the scorer uses."""

import contextlib
import email.utils
import http.server
import json
import math
import threading
import time
from types import SimpleNamespace

import harness
import pytest
from scoring_helpers import FUNCTION, OWN, score, user_file

from picoverl.http_client import request_json
from picoverl.runner import rate_limits
from picoverl.scoring import failures


class Service:
    """Scores a number as itself. `refuses(number)` gives a status and headers, or None."""

    def __init__(self):
        self.refuses = lambda number: None
        self.pauses = []  # those that the rank was to take; none takes any time
        self.refused = []

    def limit_for(self, seconds, status=429, headers=None):
        headers = {"Retry-After": "20"} if headers is None else headers
        self.refuses = lambda _: (status, headers) if sum(self.pauses) < seconds else None

    def reply_to(self, request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        number = int(body["number"] if isinstance(body, dict) else body)
        status, headers = self.refuses(number) or (200, {})
        if status != 200:
            self.refused.append(number)
        with contextlib.suppress(ConnectionError):
            request.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                request.send_header(name, value)
            request.end_headers()
            request.wfile.write(json.dumps({"score": number}).encode())


@pytest.fixture
def service(monkeypatch):
    service = Service()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            service.reply_to(self)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(failures, "time", SimpleNamespace(sleep=service.pauses.append))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        service.url = f"http://127.0.0.1:{server.server_port}"
        yield service
        server.shutdown()


def judged(toy, service, changes="", function=f"{OWN}judge"):
    changes = f"""{function} {FUNCTION}.reward_kwargs.url={service.url} reward.num_workers=0
        reward.max_concurrent=2 reward.max_retries=0 {changes}"""
    return score(toy, [(str(number), "1") for number in range(8)], changes)


@pytest.mark.parametrize("workers", harness.cases([0, 1], quick=[0]))
def test_the_whole_judge_waits_as_long_as_it_is_asked_to(toy, service, workers):
    service.limit_for(40)
    batch = judged(toy, service, f"reward.num_workers={workers}")
    assert batch.scores.tolist() == list(range(8))
    assert service.pauses == pytest.approx([20, 20], abs=0.1)
    assert len(service.refused) <= 4  # only the calls that were open, in each of two rounds


def test_without_a_header_the_pauses_double(toy, service):
    service.limit_for(30, headers={})
    assert judged(toy, service).scores.tolist() == list(range(8))
    first = service.pauses[0]
    assert service.pauses == pytest.approx([first * 2**n for n in range(len(service.pauses))])


@pytest.mark.parametrize("wait", ["20", "3600"])
def test_a_limit_that_never_lifts_is_an_error(toy, service, wait):
    service.limit_for(math.inf, headers={"Retry-After": wait})
    with pytest.raises(RuntimeError, match="(?s)429.*rate limit would not lift within 300 s"):
        judged(toy, service, "reward.max_retries=3")
    assert sum(service.pauses) <= 300


def test_a_call_that_is_always_refused_fails_alone(toy, service):
    service.refuses = lambda number: (429, {"Retry-After": "60"}) if number == 0 else None
    batch = judged(toy, service, "reward.max_concurrent=1 reward.reward_manager.name=rate_limited")
    assert batch.failure == ["error"] + [""] * 7
    assert batch.scores[1:].tolist() == list(range(1, 8))


CLIENTS = {
    "httpx": """
        import httpx
        def compute_score(solution_str, url):
            return httpx.post(url, json=solution_str).raise_for_status().json()
    """,
    "requests": """
        import requests
        def compute_score(solution_str, url):
            reply = requests.post(url, json=solution_str)
            try:
                reply.raise_for_status()
            except requests.HTTPError as error:
                raise RuntimeError("The judge is busy.") from error
            return reply.json()
    """,
    "aiohttp": """
        import aiohttp
        async def compute_score(solution_str, url):
            async with aiohttp.request("POST", url, json=solution_str) as reply:
                reply.raise_for_status()
                return await reply.json()
    """,
    "openai": """
        import openai
        async def compute_score(solution_str, url, retries=0):
            async with openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=retries) as client:
                return await client.post("/", body={"number": solution_str}, cast_to=object)
    """,
}


@pytest.mark.parametrize("client", harness.cases(list(CLIENTS), quick=["httpx"]))
def test_each_clients_error_is_understood(toy, service, tmp_path, client):
    pytest.importorskip(client)
    service.limit_for(20)
    function = f"{FUNCTION}.path={user_file(tmp_path, CLIENTS[client])}"
    assert judged(toy, service, function=function).scores.tolist() == list(range(8))
    assert service.pauses == [20]


@pytest.mark.slow
def test_a_call_that_runs_out_of_time_in_its_clients_own_wait_is_made_again(toy, service, tmp_path):
    pytest.importorskip("openai")
    service.limit_for(50, headers={"Retry-After": "50"})
    function = f"{FUNCTION}.path={user_file(tmp_path, CLIENTS['openai'])}"
    changes = f"{FUNCTION}.reward_kwargs.retries=2 reward.num_workers=1 reward.timeout=10"
    assert judged(toy, service, changes, function).scores.tolist() == list(range(8))
    assert service.pauses == [50]


def in_a_minute():
    return email.utils.formatdate(time.time() + 60, usegmt=True)


@pytest.mark.parametrize(
    ("status", "header", "expected"),
    [
        (429, "1.5", 1.5),
        (429, in_a_minute, pytest.approx(45, abs=15)),
        (429, "soon", 0),
        (429, "inf", 0),
        (429, "-3", 0),
        (503, "7", 7),
        (503, None, None),
        (404, "7", None),
    ],
)
def test_the_wait_is_read_from_the_answer(service, status, header, expected):
    value = header() if callable(header) else header
    service.limit_for(1, status, {"Retry-After": value} if value else {})
    with pytest.raises(OSError, match=str(status)) as caught:
        request_json(service.url, "1", timeout=30)
    assert rate_limits.seconds_to_wait(caught.value) == expected
