"""What a scorer may ask for and return; judges; and programs scored in a sandbox."""

import itertools
import json
import threading
import time

import harness
import pytest
import servers
import tiny
import torch
from conversations import KEY, call, heard
from replay import Replay, assert_replays

from data import Batch, Prompt
from picoverl.errors import ConfigError
from rewards import Scorer

FUNCTION = "reward.custom_reward_function"
OWN = f"{FUNCTION}.path={harness.ROOT}/tests/own_code.py {FUNCTION}.name="


@pytest.fixture(scope="module")
def levels(toy):
    rows = [tiny.row(f"{i}+", str(i), step="a column", extra_info={"n": i}) for i in range(4)]
    for index in (1, 2, 3):
        rows[index]["level"] = index
    return f"data.train_files={tiny.write_rows(toy.root / 'levels.jsonl', rows)} data.shuffle=false"


def test_a_scorer_gets_what_it_names_and_its_text_is_kept(toy, levels):
    folder = toy.folder()
    validating = f"data.val_files={toy.root}/levels.jsonl trainer.validation_data_dir={folder}/val"
    run = toy.train(levels, validating, OWN + "curious", folder=folder)
    lines = [("train", 2, x) for x in run.rollouts(2)]
    lines += [("val", n, x) for n in (0, 2) for x in harness.read_jsonl(folder / f"val/{n}.jsonl")]
    assert len(lines) == 20
    for split, step, line in lines:
        row = line["extra_info"]["n"]
        assert line["origin"].endswith(f"levels.jsonl, row {row + 1}")
        assert line["info"]["remark"] == "fine"
        seen = line["info"]["seen"]
        tokens = [line["prompt_ids"], line["response_ids"]] if split == "train" else seen[2:4]
        assert seen == [
            row or None,
            [{"role": "user", "content": f"{row}+"}],
            *tokens,
            "stop" if tokens[1][-1] in (tiny.EOS, tiny.END) else "length",
            split,
            step,
            ["data_source", "extra_info", "ground_truth", "solution_str"],
        ]


def test_a_parameter_that_is_no_column_is_refused(toy):
    with pytest.raises(ConfigError, match="curious takes level, which is no column"):
        toy.prepare(OWN + "curious")


class WithTokenRewards(Replay):
    def token_rewards(self, s):
        return torch.tensor(s["response_ids"]) % 3 / 4


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_token_rewards_reach_the_estimator_and_not_the_score(toy, method):
    run = toy.train(toy.ppo * (method == "ppo"), OWN + "by_token")
    assert_replays(run, kind=WithTokenRewards)
    assert max(sample["score"] for sample in run.rollouts(1)) < 1


def test_token_rewards_of_another_length_end_the_run(toy):
    with pytest.raises(RuntimeError, match=r"(?s)train.jsonl, row \d+.*token_rewards must be"):
        toy.train(OWN + "too_few")


@pytest.mark.parametrize(("manager", "size", "truths"), [("group", 3, 1), ("batch", 12, 4)])
def test_a_manager_says_which_samples_share_a_call(toy, levels, manager, size, truths):
    run = toy.train(levels, OWN + "ranked", f"reward.reward_manager.name={manager}")
    assert run.series("reward/size/mean") == [size] * 2
    assert run.series("reward/truths/mean") == [truths] * 2


@pytest.mark.parametrize("is_text", [False, True])
def test_trls_function_gets_trls_arguments(toy, tmp_path, is_text):
    def shown(role, text):
        return text if is_text else [{"role": role, "content": text}]

    rows = [{"prompt": shown("user", f"{i}+"), "level": i, "other": 0} for i in range(4)]
    files = f"data.train_files={tiny.write_rows(tmp_path / 'rows.jsonl', rows)} data.shuffle=false"
    for row, line in enumerate(toy.train(files, OWN + "trl_echo").rollouts(2)):
        assert line["info"]["seen"] == [
            shown("user", f"{row // 3}+"),
            shown("assistant", line["output"]),
            line["response_ids"],
            *(row // 3, 1, 3),
            ["log_extra", "log_metric", "other"],
        ]


def test_several_functions_are_summed_by_weight_and_none_leaves_one_out(toy, levels):
    run = toy.train(levels, OWN + "[length,hard_only] reward.reward_weights=[0.5,100]")
    lengths = [len(each) for each in run.responses(1)]
    expected = [length / 2 + 100 * (row >= 3) for row, length in enumerate(lengths)]
    assert [sample["score"] for sample in run.rollouts(1)] == expected
    assert run.series("reward/length/mean")[0] == pytest.approx(sum(lengths) / 12)
    assert run.series("reward/hard_only/mean") == [1, 1]
    with pytest.raises(RuntimeError, match="row 1: hard_only returned None"):
        toy.train(levels, OWN + "hard_only")
    with pytest.raises(ConfigError, match="reward.reward_weights needs one weight for each"):
        toy.prepare(levels, OWN + "[length,hard_only] reward.reward_weights=[1]")


def scored(toy, changes, texts, truth="1", source="toy"):
    from conversations import CHATML, byte_tokenizer

    words, scorer = byte_tokenizer(CHATML), Scorer(toy.command(changes).config)
    prompts = [
        Prompt(torch.tensor([i]), [], source, truth, {}, f"row {i}") for i in range(len(texts))
    ]
    responses = [words(text + words.eos_token)["input_ids"] for text in texts]
    scorer.start(words)
    try:
        return scorer.score(Batch.from_tokens(prompts, responses, [0] * len(texts)), training=True)
    finally:
        scorer.close()


def judged(toy, answer, changes="", count=12):
    with servers.serving(lambda _, text: answer(int(text))) as url:
        changes = f"{OWN}judge {FUNCTION}.reward_kwargs.url={url} {changes}"
        return scored(toy, changes, list(map(str, range(count))))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_judge_has_as_many_calls_open_as_it_may(toy, workers):
    meeting, open_calls, most = threading.Barrier(20, timeout=20), set(), []

    def answer(number):
        open_calls.add(number)
        meeting.wait()
        time.sleep(0.1)  # for one too many to arrive
        most.append(len(open_calls))
        open_calls.remove(number)
        return 200, {"score": number}

    batch = judged(toy, answer, f"reward.max_concurrent=20 reward.num_workers={workers}", 40)
    assert batch.scores.tolist() == list(range(40)) and max(most) == 20


def test_a_judges_calls_start_no_faster_than_the_rate(toy):
    start, arrivals = time.monotonic(), []

    def answer(_):
        arrivals.append(time.monotonic() - start)
        return 200, {"score": 1}

    judged(toy, answer, "reward.max_rpm=600", count=8)
    assert all(seconds >= index / 10 for index, seconds in enumerate(arrivals))


def flaky(failures):
    """Call number 3 fails so often: with a 429, a 500 and an empty reply in turn."""
    faults = itertools.islice(itertools.cycle([(429, {}), (500, {}), (200, b"")]), failures)
    return lambda number: (number == 3 and next(faults, None)) or (200, {"score": number})


def test_a_failed_call_is_repeated(toy):
    assert judged(toy, flaky(3)).scores.tolist() == list(range(12))
    assert judged(toy, flaky(5), "reward.max_retries=5").scores[3] == 3
    with pytest.raises(RuntimeError, match=r"(?s)row 3.*429.*tried 4 times"):
        judged(toy, flaky(4))


@pytest.mark.parametrize(
    ("changes", "score"),
    [("reward.error_score=-2", -2), ("reward.reward_manager.name=rate_limited", 0)],
)
def test_a_call_that_always_fails_gets_the_error_score(toy, changes, score):
    batch = judged(toy, flaky(99), changes, count=5)
    assert batch.scores.tolist() == [0, 1, 2, score, 4]
    assert batch.score_parts["errors"].tolist() == [0, 0, 0, 1, 0]


def test_a_slow_call_holds_up_no_other(toy):
    is_over = threading.Event()

    def answer(number):
        is_over.wait(30 * (number == 1))
        return 200, {"score": 5}

    batch = judged(toy, answer, "reward.num_workers=1 reward.timeout=1.5", count=3)
    is_over.set()
    assert batch.scores.tolist() == [5, 0, 5] and batch.score_parts["timed_out"][1] == 1


def test_without_an_error_score_the_run_saves_and_ends(toy):
    with pytest.raises(RuntimeError, match="the judge is down"):
        toy.train(OWN + "down_in_step_two", folder=(folder := toy.folder()))
    assert (folder / "global_step_1").is_dir()
    run = toy.train(OWN + "down_in_step_two reward.error_score=0", folder=folder)
    assert run.series("reward/errors") == [0, 12]


def in_sandbox(toy, texts, truth, answer=servers.sandbox_fusion, changes=""):
    with servers.serving(answer) as url:
        changes += f" {FUNCTION}.path=null reward.sandbox_fusion.url={url}/run_code"
        return scored(toy, changes, texts, truth, "codeforces").scores.tolist()


def block(code):
    return f"```python\n{code}\n```"


def test_a_program_scores_its_share_of_the_first_ten_cases(toy):
    numbers = range(12)
    cases = {"inputs": [f"{x}\n" for x in numbers], "outputs": [f"{x * x}\n" for x in numbers]}
    texts = [
        block("print(0)") + " or rather " + block("print(int(input()) ** 2)"),
        block("print(int(input()) * 2)"),
        block("print(int(input()) ** 2); raise SystemExit(1)"),
        block("forever"),
        "print(int(input()) ** 2)",
    ]
    assert in_sandbox(toy, texts, json.dumps(cases)) == [1, 0.2, 0, 0, 0]


def test_cases_may_call_a_function_or_assert(toy):
    texts = [block("def f(a, b): return [gcd(a, b)]"), block("def f(a, b): return [a]")]
    texts.append(block("class Solution:\n  def f(self, a, b): return [b - a]"))
    calls = {"fn_name": "f", "inputs": ["2\n4", "6\n9"], "outputs": ["[2]", "[3]"]}
    assert in_sandbox(toy, texts, calls) == [1, 0.5, 1]
    asserts = {"assert_case": ["assert f(2, 4) == [2]", "assert f(6, 9) == [3]"]}
    assert in_sandbox(toy, texts[1:2], asserts) == [0.5]


@pytest.mark.parametrize(
    "reply", [(429, {}), (504, b""), (200, b""), (200, {"status": "SandboxError"}), (200, {})]
)
def test_a_failing_sandbox_is_never_a_wrong_answer(toy, reply):
    cases, texts = {"inputs": [""], "outputs": ["1"]}, [block("print(1)")]
    with pytest.raises(RuntimeError, match="reward.sandbox_fusion.url"):
        in_sandbox(toy, texts, cases, lambda *_: reply)
    once = [reply]
    answer = lambda *asked: once.pop() if once else servers.sandbox_fusion(*asked)  # noqa: E731
    assert in_sandbox(toy, texts, cases, answer) == [1]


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
    changes = f"{FUNCTION}.path=null data.train_files={rows} reward.sandbox_fusion.url="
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
