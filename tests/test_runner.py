"""The two runners of users' code, and the pauses between retries. Nothing here trains."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import harness
import numpy as np
import psutil
import pytest
from scoring_helpers import surviving_processes, user_file

from picoverl.runner import calls, fork_server
from picoverl.runner.pool import Pool
from picoverl.runner.threads import Threads

both_runners = pytest.mark.parametrize(
    "make_runner", [Threads, lambda function: Pool(function, 2)], ids=["threads", "processes"]
)


def values(outcomes):
    assert not any(outcome.error for outcome in outcomes)
    return [outcome.value for outcome in outcomes]


@both_runners
@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_returns_raises_or_times_out(make_runner, is_async):
    def plain(seconds):
        time.sleep(seconds)
        return 1 / seconds

    async def awaiting(seconds):
        await asyncio.sleep(seconds)
        return 1 / seconds

    with closing(make_runner(awaiting if is_async else plain)) as runner:
        late, failed, fine = runner.run([30, 0, 0.01], timeout=0.5)
    assert late.timed_out and isinstance(late.error, TimeoutError)
    assert not failed.timed_out and "division by zero" in str(failed.error)
    assert fine == calls.Outcome(100)


@both_runners
def test_a_key_keeps_its_thread_or_process_until_it_is_released(make_runner):
    with closing(make_runner(lambda _: threading.get_native_id())) as runner:
        first = values(runner.run([0, 0, 0], 30, keys="abc"))
        assert len(set(first)) == 3
        assert values(runner.run([0, 0, 0], 30, keys="cba")) == first[::-1]
        runner.release("b")
        assert {"a", "b", "c"} & set(runner.keys()) == {"a", "c"}


@pytest.mark.parametrize("workers", [1, 3])
def test_each_call_is_made_once_when_some_in_a_chunk_hang(tmp_path, workers):
    hanging = [0, 3, 299]

    def call(number):
        with (tmp_path / "calls").open("a") as file:
            print(number, file=file)
        if number in hanging:
            time.sleep(600)
        return -number

    with closing(Pool(call, workers)) as pool:
        outcomes = pool.run(range(300), timeout=1)
    for number, outcome in enumerate(outcomes):
        assert outcome.timed_out if number in hanging else outcome == calls.Outcome(-number)
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(300))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_call_may_change_an_argument_that_others_share(workers):
    with closing(Pool(list.pop, workers)) as pool:
        assert values(pool.run([["a", "b"]] * 20, timeout=30)) == ["b"] * 20


def test_the_time_limit_is_for_each_call_and_not_for_a_chunk():
    with closing(Pool(time.sleep, 1)) as pool:
        assert values(pool.run([0.25] * 8 + [0] * 40, timeout=1.5)) == [None] * 48


@pytest.mark.slow
def test_a_frozen_worker_does_not_hold_up_a_long_message(monkeypatch):
    monkeypatch.setattr(fork_server, "SECONDS_TO_TRANSFER", 1)
    with closing(Pool(len, 1)) as pool:
        psutil.Process(pool.workers[0].pid).suspend()
        late, fine = pool.run([bytes(10**7), b"x"], timeout=1)
    assert late.timed_out and fine.value == 1


def test_workers_end_with_a_rank_that_is_killed(tmp_path):
    program = """
        from picoverl.runner.pool import Pool
        def call(_):
            _note(os.getpid())
            _note(subprocess.Popen(["sleep", "900"], start_new_session=True).pid)
            os.kill(rank, signal.SIGKILL)
            time.sleep(900)
        rank = os.getpid()
        Pool(call, 1).run([0], 900)
    """
    rank = subprocess.run([sys.executable, user_file(tmp_path, program)], env=harness.environment())
    assert rank.returncode == -signal.SIGKILL and surviving_processes(tmp_path) == []


def test_a_replaced_worker_holds_nothing_of_the_grown_rank():
    def call(seconds):
        time.sleep(seconds)
        return psutil.Process().memory_info().rss

    with closing(Pool(call, 1)) as pool:
        grown = np.ones(2**28, np.uint8)
        before, late, after = pool.run([0, 900, 0], 0.5)
    assert late.timed_out and after.value - before.value < grown.nbytes / 10


def test_workers_load_no_torch():
    modules = "picoverl.runner.fork_server, picoverl.scoring.functions, picoverl.extensions.judges"
    program = f"import sys, {modules}; print('torch' in sys.modules)"
    assert harness.execute([sys.executable, "-c", program]).stdout == "False\n"


def test_the_pause_between_retries_doubles_up_to_a_minute(monkeypatch):
    pauses = []
    monkeypatch.setattr(calls, "FIRST_PAUSE", 1.0)
    monkeypatch.setattr(calls, "time", SimpleNamespace(sleep=pauses.append))
    assert list(calls.attempts(8)) == list(range(9))
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60]
