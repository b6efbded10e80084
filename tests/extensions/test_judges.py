"""Scorers that wait on a service: their limits, retries and time-outs."""

import itertools
import threading
import time

import pytest
import servers
from scoring_helpers import FUNCTION, OWN, score, user_file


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
    """Return a service whose call number 3 fails this often: with 429, 500 or an empty reply."""
    faults = itertools.islice(itertools.cycle([(429, {}), (500, {}), (200, b"")]), failures)
    return lambda number: (number == 3 and next(faults, None)) or (200, {"score": number})


def test_a_failed_call_is_repeated(toy):
    assert judged(toy, flaky(3)).scores.tolist() == list(range(12))
    assert judged(toy, flaky(5), "reward.max_retries=5").scores[3] == 3
    with pytest.raises(RuntimeError, match=r"(?s)row 3.*429.*tried 4 times"):
        judged(toy, flaky(4))


@pytest.mark.parametrize(
    ("changes", "error_score"),
    [("reward.error_score=-2", -2), ("reward.reward_manager.name=rate_limited", 0)],
)
def test_a_call_that_always_fails_gets_the_error_score(toy, changes, error_score):
    batch = judged(toy, flaky(99), changes, count=5)
    assert batch.scores.tolist() == [0, 1, 2, error_score, 4]
    assert batch.score_parts["errors"].tolist() == [0, 0, 0, 1, 0]


def test_a_slow_call_holds_up_no_other(toy):
    is_over = threading.Event()

    def answer(number):
        if number == 1:
            is_over.wait(30)
        return 200, {"score": 5}

    batch = judged(toy, answer, "reward.num_workers=1 reward.timeout=1.5", count=3)
    is_over.set()
    assert batch.scores.tolist() == [5, 0, 5] and batch.score_parts["timed_out"][1] == 1


def test_under_a_rate_limit_plain_functions_run_in_threads(toy, tmp_path):
    code = """
        meeting = threading.Barrier(6, timeout=20)
        def compute_score(solution_str):
            return meeting.wait()
    """
    changes = f"{FUNCTION}.path={user_file(tmp_path, code)} reward.max_rpm=60000"
    assert sorted(score(toy, [("x", "1")] * 6, changes).scores.tolist()) == list(range(6))


def test_a_call_that_blocks_the_event_loop_costs_only_its_own_score(toy, tmp_path, capsys):
    code = """
        async def compute_score(solution_str):
            if solution_str == "block":
                time.sleep(900)
            return 1
    """
    changes = f"{FUNCTION}.path={user_file(tmp_path, code)} reward.timeout=0.5"
    batch = score(toy, [("x", "1"), ("block", "1"), ("x", "1")], changes)
    assert batch.scores.tolist() == [1, 0, 1]
    assert batch.score_parts["timed_out"].tolist() == [0, 1, 0]
    assert "blocked or ended its process" in capsys.readouterr().err
