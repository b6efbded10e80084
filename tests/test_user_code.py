"""A scorer or an environment works as it does in a plain script."""

import signal
import subprocess
import sys
import textwrap
import time
from contextlib import closing

import harness
import numpy as np
import psutil
import pytest
from test_rewards import FUNCTION, score

from picoverl.runner.pool import Pool

IMPORTS = """import asyncio, atexit, multiprocessing, os, re, signal, socket, sqlite3, subprocess
import threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
HERE = os.path.dirname(__file__)
def _note(pid):
    with open(HERE + "/pids", "a") as file:
        print(pid, file=file)
def _compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
"""


def written(tmp_path, code):
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(IMPORTS + textwrap.dedent(code))
    return path


def scores(toy, tmp_path, on_import, on_call, *changes, samples=4):
    function = f"def compute_score(solution_str, **_):\n    {on_call}\n"
    path = written(tmp_path, f"{on_import}\n{function}")
    return score(toy, [("x", "1")] * samples, f"{FUNCTION}.path={path}", *changes)


def left_over(tmp_path):
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert pids
    return harness.survivors([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)])


@pytest.mark.parametrize(
    ("on_import", "on_call"),
    [
        (
            "pool = ThreadPoolExecutor(1); pool.submit(int).result()",
            "return pool.submit(len, 'x').result()",
        ),
        (
            "loop = asyncio.new_event_loop()\n"
            "threading.Thread(target=loop.run_forever, daemon=True).start()",
            "return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 1), loop).result()",
        ),
        ("db = sqlite3.connect(':memory:')", "return db.execute('select 1').fetchone()[0]"),
        ("pid = os.getpid()", "return pid == os.getpid()"),
        ("import neighbour", "return neighbour.pool.submit(len, 'x').result()"),
        (
            "spawn = multiprocessing.get_context('spawn')\ndef one(): return 1",
            "return ProcessPoolExecutor(1, spawn).submit(one).result()",
        ),
        (
            "",
            "p = multiprocessing.Process(target=time.sleep, args=[900]); p.start(); p.terminate(); "
            "p.join(); return p.exitcode == -signal.SIGTERM",
        ),
        ("", "return os.wait()[1] == 0 if os.fork() else exit()"),
        ("time.sleep(1.5 * (os.getsid(0) == os.getppid()))", "return 1"),  # a slow import is free
    ],
)
def test_a_scorer_may_use_threads_processes_and_connections(toy, tmp_path, on_import, on_call):
    (tmp_path / "neighbour.py").write_text(
        IMPORTS + "pool = ThreadPoolExecutor(1); pool.submit(int).result()"
    )
    limit = f"reward.timeout={1 if 'sleep(1.5' in on_import else 10}"
    assert scores(toy, tmp_path, on_import, on_call, limit).scores.tolist() == [1] * 4


def test_a_file_that_can_be_imported_only_once_still_scores(toy, tmp_path, capsys):
    port = f"server = socket.create_server(('127.0.0.1', {harness.free_port()}))"
    assert scores(toy, tmp_path, port, "return 1").scores.tolist() == [1] * 4
    assert "Address already in use" in capsys.readouterr().err


def test_workers_draw_their_own_numbers_and_flush_their_files(toy, tmp_path):
    on_import = "import numpy as np\nlog = open(HERE + '/log', 'a')"
    batch = scores(toy, tmp_path, on_import, "log.write('x'); return np.random.rand()")
    assert len(set(batch.scores.tolist())) == 4 and (tmp_path / "log").read_text() == "xxxx"


@pytest.mark.parametrize(
    "call",
    [
        "p = subprocess.Popen(['sleep', '900']); _note(p.pid); p.wait()",
        "p = subprocess.Popen(['sleep', '900'], start_new_session=True); _note(p.pid); p.wait()",
        "_note(subprocess.getoutput('setsid env -i sleep 900 >&- 2>&- & echo $!')); time.sleep(99)",
        "_note(os.getpid()); re.match('(a+)+$', 'a' * 60 + 'b')",
    ],
)
def test_a_time_out_leaves_no_process(toy, tmp_path, call):
    batch = scores(toy, tmp_path, "", call, "reward.timeout=0.5", samples=2)
    assert batch.score_parts["timed_out"].tolist() == [1, 1] and left_over(tmp_path) == []


@pytest.mark.parametrize("ending", [signal.SIGSEGV, signal.SIGKILL, signal.SIGTERM])
def test_a_crash_is_a_crash_though_a_child_holds_the_pipe(toy, tmp_path, ending):
    call = f"m = multiprocessing.Manager(); _note(m._process.pid); os.kill(os.getpid(), {ending})"
    with pytest.raises(RuntimeError, match=f"(?s)file, row 0.*exit status -{ending}"):
        scores(toy, tmp_path, "", call, samples=1)
    assert left_over(tmp_path) == []


def test_an_exception_cannot_drive_the_terminal(toy, tmp_path):
    with pytest.raises(RuntimeError) as failure:
        scores(toy, tmp_path, "", r"raise ValueError(chr(27) + '[2J')")
    assert r"ValueError: \x1b[2J" in str(failure.value)


def test_a_wait_for_a_core_is_not_the_calls_own_time(toy, tmp_path):
    on_import = (
        "if os.getsid(0) == os.getppid(): os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    )
    changes = "reward.num_workers=12 reward.timeout=0.6"
    batch = scores(toy, tmp_path, on_import, "_compute(0.1); return 1", changes, samples=12)
    assert batch.scores.tolist() == [1] * 12


def test_workers_end_with_a_rank_that_is_killed(tmp_path):
    program = """
        from picoverl.runner.pool import Pool
        def call(_):
            _note(os.getpid())
            _note(subprocess.Popen(["sleep", "900"], start_new_session=True).pid)
            os.kill(rank, signal.SIGKILL)
            time.sleep(900)
        rank = os.getpid()
        list(Pool(call, 1).outcomes([0], 900))
    """
    rank = subprocess.run([sys.executable, written(tmp_path, program)], env=harness.environment())
    assert rank.returncode == -signal.SIGKILL and left_over(tmp_path) == []


def test_a_replaced_worker_holds_nothing_of_the_grown_rank():
    def call(seconds):
        time.sleep(seconds)
        return psutil.Process().memory_info().rss

    with closing(Pool(call, 1)) as pool:
        grown = np.ones(2**28, np.uint8)
        before, late, after = (outcome for _, outcome in pool.outcomes([0, 900, 0], 0.5))
    assert late.timed_out and after.value - before.value < grown.nbytes / 10


def played(toy, tmp_path, step, isolation, *changes, start="pass", is_async=False):
    code = f"""
        class Environment:
            def __init__(self):
                self.pid, self.db = os.getpid(), sqlite3.connect(":memory:")
                {start}
            {"async " * is_async}def step(self, message):
                {step}
                return "on", float(self.pid == os.getpid()), False
            def close(self):
                self.db.close()
    """
    section = "rollout.multi_turn"
    own = f"""{section}.environment.path={written(tmp_path, code)} {section}.isolation={isolation}
        {section}.max_assistant_turns=2 trainer.total_training_steps=1"""
    (line,) = toy.train(toy.game, own, *changes).metrics
    counts = [line[f"multi_turn/{name}"] for name in ("errors", "timeouts")]
    return line["critic/score/mean"], *counts


NO_SCORER = f"{FUNCTION}.path=null"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_an_environment_keeps_its_connection(toy, tmp_path, isolation, is_async):
    step, options = "self.db.execute('select 1')", {"start": "asyncio.run(asyncio.sleep(0))"}
    assert played(toy, tmp_path, step, isolation, NO_SCORER, is_async=is_async, **options) == (
        2,
        0,
        0,
    )


def test_in_processes_an_environment_has_signals_and_the_interpreter_to_itself(toy, tmp_path):
    step = "signal.signal(signal.SIGALRM, print); _note(os.getpid()); _compute(0.1)"
    start = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    limit = "rollout.multi_turn.timeout=0.6"
    assert played(toy, tmp_path, step, "process", NO_SCORER, limit, start=start) == (2, 0, 0)
    assert len(set((tmp_path / "pids").read_text().split())) == 12 and left_over(tmp_path) == []


@pytest.mark.parametrize(
    ("step", "isolation", "is_late", "words"),
    [
        ("re.match('(a+)+$', 'a' * 60 + 'b')", "process", True, "Its conversation ends"),
        ("os.abort()", "process", False, "Crash: exit status -6"),
        ("raise KeyError('own')", "process", False, "KeyError: 'own'\". The model is told"),
        ("threading.Event().wait(1)", "thread", True, "rollout.multi_turn.isolation=process"),
    ],
)
def test_a_failing_environment_is_counted(toy, tmp_path, capsys, step, isolation, is_late, words):
    limit = "rollout.multi_turn.timeout=0.3"
    reward, errors, timeouts = played(toy, tmp_path, step, isolation, NO_SCORER, limit)
    assert reward == 0 and (timeouts > 0 if is_late else errors > timeouts == 0)
    assert words in capsys.readouterr().err


def test_isolation_changes_no_result(toy):
    tools = f"{toy.caller} rollout.multi_turn.function_tool_path={harness.ROOT}/tests/toy_tools.py"
    tools += " data.max_response_length=120 rollout.multi_turn.max_parallel_calls=2"
    threads, processes = (
        toy.train(toy.game, tools, f"rollout.multi_turn.isolation={each}")
        for each in ("thread", "process")
    )
    assert sum(threads.series("multi_turn/tool_calls")) > 0
    assert threads.rollouts(2) == processes.rollouts(2)
