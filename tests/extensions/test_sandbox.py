"""Programs that are scored in a stand-in for the Sandbox Fusion service."""

import json
import threading
import time

import harness
import pytest
import servers
import tiny
from conversations import CHATML, KEY, byte_tokenizer, call, heard
from scoring_helpers import NO_FUNCTION, score

from config import SandboxConfig
from picoverl.errors import ConfigError
from picoverl.extensions.sandbox import Sandbox
from picoverl.scoring.results import Sample


def in_sandbox(toy, texts, truth, answer=servers.sandbox_fusion, changes=""):
    with servers.serving(answer) as url:
        changes += f" {NO_FUNCTION} reward.sandbox_fusion.url={url}/run_code"
        samples = [(text, truth) for text in texts]
        batch = score(toy, samples, changes, source="codeforces", tokenizer=byte_tokenizer(CHATML))
    return batch.scores.tolist()


def block(code):
    return f"```python\n{code}\n```"


def test_a_program_scores_its_share_of_all_the_cases(toy):
    numbers = range(12)
    cases = {"inputs": [f"{x}\n" for x in numbers], "outputs": [f"{x * x}\n" for x in numbers]}
    texts = [
        block("print(0)") + " or rather " + block("print(int(input()) ** 2)"),
        block("print(int(input()) ** 2 % 100)"),
        block("forever"),
        "print(int(input()) ** 2)",
    ]
    assert in_sandbox(toy, texts, json.dumps(cases)) == [1, 10 / 12, 0, 0]


ADD = "def add(a, b): return a + b\n"
ASSERTS = {"assert_case": ["assert add(1, 2) == 3"]}
UNITTEST = """import unittest
class Test(unittest.TestCase):
    def test(self): self.assertEqual(add(1, 2), 3)
if __name__ == "__main__": unittest.main()"""


def prints(output, given=""):
    return {"inputs": [given], "outputs": [output]}


def returns(outputs, *inputs):
    return {"fn_name": "add", "inputs": list(inputs), "outputs": outputs}


@pytest.mark.parametrize(
    ("program", "truth", "share"),
    [
        ("raise SystemExit", ASSERTS, 0),
        ("import os; os._exit(0)", ASSERTS, 0),
        ("def add(a, b): raise SystemExit", ASSERTS, 0),
        ("import atexit, os; atexit.register(os._exit, 0)", ASSERTS, 0),
        (ADD + "if __name__ == '__main__': input()", ASSERTS, 1),
        (ADD, {"assert_case": [UNITTEST]}, 1),
        ("add = max", {"assert_case": [UNITTEST]}, 0),
        (ADD, returns([3, 4], [1, 2], [2, 2]), 1),
        (ADD, returns([[3], [4]], [1, 2], [2, 2]), 1),
        (ADD, returns([[3], [4, 5]], [1, 2], [[4], [5]]), 0.5),
        (ADD, returns(["3", "12"], [1, 2], ["1", "2"]), 0.5),
        (ADD, returns(['"ab"', "ab", "[1,2]"], '"a"\n"b"', '"a"\n"b"', "[1]\n[2]"), 1),
        ("def add(a): return a[2]", returns([5], [{"2": 5}]), 1),
        (ADD, returns([0.3, 0.31], [0.1, 0.2], [0.1, 0.2]), 0.5),
        ("def add(a): return a or None", returns([None, None], [0], [1]), 0.5),
        ("def add(a): print(3); return a, {a: a}", returns([[1, {"1": 1}]], [1]), 1),
        ("from __future__ import annotations\n" + ADD, returns(["3"], "1\n2"), 1),
        ("print(3); raise SystemExit", returns(["3"], "1\n2"), 0),
        ("print(1, 2); print(3)", prints("1 2 \n3 \n"), 1),
        ("print(1, 2); print(3)", prints("1 2\r\n3\r\n"), 1),
        ("print(1, 2, ''); print(3)", prints(["1 2", "3"]), 1),
        ("print(1, 2, 3)", prints("1 2\n3"), 0),
        ("print(1); print(2)", prints("1"), 0),
        ("print(input() + input())", prints("ab", ["a", "b"]), 1),
        ("print(1 / 3, 2)", prints("0.333333 2.00"), 1),
        ("print(0.3334)", prints("0.333333"), 0),
        ("print(10**9 + 1)", prints("1000000000"), 0),
        ("print(1); raise SystemExit", prints("1"), 1),
        ("print(1); raise SystemExit(1)", prints("1"), 0),
        ("print('```')", prints("```"), 1),
    ],
)
def test_a_program_passes_just_the_cases_that_it_solves(program, truth, share):
    assert share_passed(block(program), truth) == share


def share_passed(text, truth, truncated=False):
    sample = Sample("apps", "", truth, {}, [], [], truncated, "row 1", [], text)
    with servers.serving(servers.sandbox_fusion) as url:
        ((_, outcome),) = Sandbox(SandboxConfig(url=f"{url}/run_code"), 30).outcomes([sample])
    return outcome.value[0].parts["score"]


def test_a_program_that_was_cut_off_is_no_answer():
    assert share_passed("```py\nprint(1)", prints("1")) == 1
    assert share_passed("```py\nprint(1)", prints("1"), truncated=True) == 0
    assert share_passed(block("print(1)") + " This is", prints("1"), truncated=True) == 1


@pytest.mark.parametrize(
    "truth",
    [
        returns([3], "a = 1, b = 2"),
        returns([3], 1),
        prints("3", [[1, 2]]),
        [prints("3")],
        prints(None),
    ],
)
def test_cases_in_an_unknown_form_are_refused(truth):
    with pytest.raises(ValueError, match="must be|no object"):
        Sandbox(SandboxConfig(), 30).check(truth)


@pytest.mark.slow
def test_cases_may_call_a_function_or_assert(toy):
    texts = [block("def f(a, b): return [gcd(a, b)]"), block("def f(a, b): return [a]")]
    texts.append(block("class Solution:\n  def f(self, a, b): return [b - a]"))
    calls = {"fn_name": "f", "inputs": ["2\n4", "6\n9"], "outputs": ["[2]", "[3]"]}
    assert in_sandbox(toy, texts, calls) == [1, 0.5, 1]
    asserts = {"assert_case": ["assert f(2, 4) == [2]", "assert f(6, 9) == [3]"]}
    assert in_sandbox(toy, texts[1:2], asserts) == [0.5]


@pytest.mark.parametrize(
    "reply",
    harness.cases(
        [(500, {}), (504, b""), (200, b""), (200, {"status": "SandboxError"}), (200, {})],
        quick=[(500, {}), (200, {"status": "SandboxError"})],
    ),
)
def test_a_failing_sandbox_is_never_a_wrong_answer(toy, reply):
    cases, texts = {"inputs": [""], "outputs": ["1"]}, [block("print(1)")]
    with pytest.raises(RuntimeError, match="reward.sandbox_fusion.url"):
        in_sandbox(toy, texts, cases, lambda *_: reply)
    once = [reply]

    def fails_once(path, body):
        return once.pop() if once else servers.sandbox_fusion(path, body)

    assert in_sandbox(toy, texts, cases, fails_once) == [1]


def test_a_sandboxs_rate_limit_uses_no_retry(toy):
    refusals = [(429, {})] * 5

    def busy_at_first(path, body):
        return refusals.pop() if refusals else servers.sandbox_fusion(path, body)

    cases = {"inputs": [""], "outputs": ["1"]}
    assert in_sandbox(toy, [block("print(1)")], cases, busy_at_first) == [1]


def test_a_retry_runs_only_the_cases_that_got_no_answer(toy):
    asked = []

    def answer(path, body):
        asked.append(body["stdin"])
        if body["stdin"] == "2" and asked.count("2") < 3:
            return 503, {}
        return servers.sandbox_fusion(path, body)

    cases = {"inputs": ["1", "2", "3", "4"], "outputs": ["1", "2", "3", "wrong"]}
    assert in_sandbox(toy, [block("print(input())")], cases, answer) == [0.75]
    assert sorted(asked) == ["1", "2", "2", "2", "3", "4"]


@pytest.mark.slow
def test_a_silent_sandbox_is_a_time_out_but_an_endless_program_is_wrong(toy):
    is_over = threading.Event()

    def answer(path, body):
        is_over.wait(60 if "silence" in body["code"] else body["run_timeout"])
        return servers.sandbox_fusion(path, body)

    texts, cases = [block("silence"), block("forever")], {"inputs": [""], "outputs": ["1"]}
    assert in_sandbox(toy, texts, cases, answer, "reward.timeout=1 reward.timeout_score=-5") == [
        -5,
        0,
    ]
    is_over.set()


def test_the_sandboxs_limits(toy):
    meeting, open_calls, seen = threading.Barrier(3, timeout=20), [], set()

    def answer(path, body):
        open_calls.append(1)
        meeting.wait()
        time.sleep(0.05)
        seen.add((len(open_calls) <= 3, body["memory_limit_MB"]))
        open_calls.pop()
        return servers.sandbox_fusion(path, body)

    limits = "reward.sandbox_fusion.max_concurrent=3 reward.sandbox_fusion.memory_limit_mb=77"
    cases = {"inputs": [""] * 3, "outputs": ["1"] * 3}
    assert in_sandbox(toy, [block("print(1)")] * 2, cases, answer, limits) == [1, 1]
    assert seen == {(True, 77)}


def test_rows_of_code_are_checked_at_the_start(toy, tmp_path):
    rows = tiny.write_rows(tmp_path / "code.jsonl", [tiny.row("a", '{"inputs": []}', "apps")] * 4)
    changes = f"{NO_FUNCTION} data.train_files={rows} reward.sandbox_fusion.url="
    for url, words in [
        ("null", "no scorer"),
        ("localhost:1", "Write one such as"),
        ("http://127.0.0.1:1", "row 1.*lists of one length"),
    ]:
        with pytest.raises(ConfigError, match=words):
            toy.prepare(changes + url)


def test_the_example_tool_runs_code_in_the_sandbox(play, monkeypatch):
    tool = f"{KEY}.enable=true {KEY}.function_tool_path={harness.ROOT}/examples/sandbox.py"
    script = [call("python", code=code) for code in ("print(6 * 7)", "1 / 0", "forever")]
    with servers.serving(servers.sandbox_fusion) as url:
        monkeypatch.setenv("SANDBOX_URL", f"{url}/run_code")
        printed, failed, late = heard(play([*script, "done"], tool))
    assert printed == "42\n" and "ZeroDivisionError" in failed and "out of time" in late
