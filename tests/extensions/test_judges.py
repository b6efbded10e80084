"""Scorers that wait on a service: their limits, retries and time-outs."""

import itertools
import math
import threading
import time

import harness
import pytest
import servers
from scoring_helpers import FUNCTION, OWN, score, surviving_processes, user_file


def judged(toy, answer, changes="", count=12):
    """Score the responses "0", "1" and so on with a service that replies `answer(number)`."""
    with servers.serving(lambda _, text: answer(int(text))) as url:
        changes = f"{OWN}judge {FUNCTION}.reward_kwargs.url={url} {changes}"
        return score(toy, [(str(number), "1") for number in range(count)], changes)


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
    """Return a service whose call number 3 fails this often: with 503, 500 or an empty reply."""
    faults = itertools.islice(itertools.cycle([(503, {}), (500, {}), (200, b"")]), failures)
    return lambda number: (number == 3 and next(faults, None)) or (200, {"score": number})


@pytest.mark.slow
def test_a_failed_call_is_repeated(toy):
    assert judged(toy, flaky(3)).scores.tolist() == list(range(12))
    assert judged(toy, flaky(5), "reward.max_retries=5").scores[3] == 3
    with pytest.raises(RuntimeError, match=r"(?s)row 3.*503.*tried 4 times"):
        judged(toy, flaky(4))


@pytest.mark.parametrize(
    ("changes", "score"),
    [("reward.error_score=-2", -2), ("reward.reward_manager.name=rate_limited", math.nan)],
)
def test_a_call_that_always_fails_has_only_a_score_that_the_user_sets(toy, changes, score):
    batch = judged(toy, flaky(99), changes, count=5)
    assert batch.scores.tolist() == pytest.approx([0, 1, 2, score, 4], nan_ok=True)
    assert batch.failure == ["", "", "", "error", ""]


def test_a_slow_call_holds_up_no_other(toy):
    is_over = threading.Event()

    def answer(number):
        if number == 1:
            is_over.wait(30)
        return 200, {"score": 5}

    batch = judged(toy, answer, "reward.num_workers=1 reward.timeout=1.5", count=3)
    is_over.set()
    assert batch.scores[[0, 2]].tolist() == [5, 5] and batch.failure == ["", "timeout", ""]


def test_under_a_rate_limit_plain_functions_run_in_threads(toy, tmp_path):
    code = """
        meeting = threading.Barrier(6, timeout=20)
        def compute_score(solution_str):
            return meeting.wait()
    """
    changes = f"{FUNCTION}.path={user_file(tmp_path, code)} reward.max_rpm=60000"
    assert sorted(score(toy, [("x", "1")] * 6, changes).scores.tolist()) == list(range(6))


# Calls that misbehave. Each response is the name of what its call does.

JUDGE = """
    def log(event, number):
        with open(HERE + "/log", "a") as file:
            print(event, number, time.monotonic(), file=file)

    async def compute_score(solution_str, extra_info):
        log("start", extra_info.get("n", -1))
        await asyncio.sleep(0.01)
        match solution_str:
            case "block": time.sleep(900)
            case "spin": re.match("(a+)+$", "a" * 60 + "b")
            case "crash": os._exit(3)
            case "raise": raise OSError("down")
            case "cancel": raise asyncio.CancelledError
            case "slow": await asyncio.sleep(0.4)
            case "hog":
                while True:
                    time.sleep(0.7)
                    await asyncio.sleep(0)
            case "steps":
                for _ in range(10):
                    await asyncio.sleep(0.01)
            case "stubborn":
                while True:
                    try: await asyncio.sleep(900)
                    except BaseException: pass
        log("end", extra_info.get("n", -1))
        return 1

    async def other(solution_str, extra_info):
        return await compute_score(solution_str, extra_info)
"""


def logged(toy, tmp_path, texts, changes=""):
    """Return the batch's failures."""
    settings = f"{FUNCTION}.path={user_file(tmp_path, JUDGE)} reward.timeout=1 reward.error_score=0"
    batch = score(toy, [(text, "1") for text in texts], settings, "reward.max_retries=1", changes)
    assert all(batch.scores[row] >= 1 for row, failure in enumerate(batch.failure) if not failure)
    return batch.failure


def events(tmp_path):
    lines = map(str.split, (tmp_path / "log").read_text().splitlines())
    return [(event, int(number), float(seconds)) for event, number, seconds in lines]


def assert_no_finished_call_is_made_again(tmp_path):
    finished = set()
    for event, number, _ in events(tmp_path):
        assert number not in finished
        if event == "end":
            finished.add(number)


def assert_rate(tmp_path, per_second):
    """A call may note its start late, on a busy machine, but not a whole turn late."""
    starts = [seconds for event, _, seconds in events(tmp_path) if event == "start"]
    for (first, begin), (last, end) in itertools.combinations(enumerate(starts), 2):
        assert last - first <= (end - begin) * per_second + 1


@pytest.mark.parametrize("rpm", harness.cases([120, 600], quick=[600]))
def test_the_rate_holds_when_a_call_blocks(toy, tmp_path, rpm):
    texts = ["x"] * 5 + ["block"] + ["x"] * 10
    failures = logged(toy, tmp_path, texts, f"reward.max_rpm={rpm}")
    assert failures == [""] * 5 + ["timeout"] + [""] * 10
    assert_no_finished_call_is_made_again(tmp_path)
    assert_rate(tmp_path, rpm / 60)


FAULTS = {"block": "timeout", "spin": "timeout", "hog": "timeout", "stubborn": "timeout"}
FAULTS |= {"crash": "error", "raise": "error", "cancel": "error"}


@pytest.mark.parametrize("limit", harness.cases(["null", "1200"], quick=["null"]))
@pytest.mark.parametrize("fault", harness.cases(FAULTS, quick=["crash"]))
def test_a_failure_is_only_the_guilty_calls(toy, tmp_path, fault, limit):
    texts = ["x", "slow", "steps", "x", fault, "x", "steps", "slow"]
    failures = logged(toy, tmp_path, texts, f"reward.max_rpm={limit}")
    assert failures == [FAULTS.get(text, "") for text in texts]
    assert_no_finished_call_is_made_again(tmp_path)
    if limit != "null":
        assert_rate(tmp_path, 20)


def test_the_rate_holds_over_functions_and_batches(toy, tmp_path):
    for _ in range(3):
        logged(toy, tmp_path, ["x"], f"{FUNCTION}.name=[compute_score,other] reward.max_rpm=240")
    assert len(events(tmp_path)) == 12
    assert_rate(tmp_path, 4)


@pytest.mark.parametrize("kind", harness.cases(["plain", "async"], quick=["plain"]))
def test_a_call_that_times_out_ends_before_another_takes_its_place(toy, tmp_path, kind):
    code = """
        import fcntl
        def plain(solution_str):
            with open(HERE + "/lock", "w") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if solution_str == "hang":
                    _note(subprocess.Popen(["sleep", "900"]).pid)
                    time.sleep(900)
                return 1
        async def in_a_thread(solution_str):
            return await asyncio.to_thread(plain, solution_str)
    """
    name = "plain" if kind == "plain" else "in_a_thread"
    changes = f"{FUNCTION}.path={user_file(tmp_path, code)} {FUNCTION}.name={name}"
    changes += " reward.max_concurrent=1 reward.max_rpm=60000 reward.timeout=0.5"
    assert score(toy, [("hang", "1"), ("x", "1")], changes).failure == ["timeout", ""]
    assert surviving_processes(tmp_path) == []


@pytest.mark.slow
def test_the_rate_holds_over_ranks_steps_and_validation(toy, tmp_path):
    changes = f"{FUNCTION}.path={user_file(tmp_path, JUDGE)} reward.max_rpm=300"
    changes += f" reward.num_workers=1 data.val_files={toy.data} data.val_batch_size=1"
    toy.launch(2, {"run": f"{changes} trainer.test_freq=2"})
    assert len(events(tmp_path)) == 2 * (2 * 12 + 2 * 12)
    assert_rate(tmp_path, 5)
