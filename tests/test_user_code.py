"""A custom scorer works as it does in a plain script, and leaves no process behind."""

import signal

import harness
import pytest
from scoring_helpers import FUNCTION, USER_FILE_HEADER, score, surviving_processes, user_file


def scores(toy, tmp_path, on_import, on_call, *changes, samples=4):
    """Score with a file that runs `on_import`, and whose function is `on_call`."""
    function = f"def compute_score(solution_str, **_):\n    {on_call}\n"
    path = user_file(tmp_path, f"{on_import}\n{function}")
    return score(toy, [("x", "1")] * samples, f"{FUNCTION}.path={path}", *changes)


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
        USER_FILE_HEADER + "pool = ThreadPoolExecutor(1); pool.submit(int).result()"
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
    assert batch.score_parts["timed_out"].tolist() == [1, 1] and surviving_processes(tmp_path) == []


@pytest.mark.parametrize("ending", [signal.SIGSEGV, signal.SIGKILL, signal.SIGTERM])
def test_a_crash_is_a_crash_though_a_child_holds_the_pipe(toy, tmp_path, ending):
    call = f"m = multiprocessing.Manager(); _note(m._process.pid); os.kill(os.getpid(), {ending})"
    with pytest.raises(RuntimeError, match=f"(?s)file, row 0.*exit status -{ending}"):
        scores(toy, tmp_path, "", call, samples=1)
    assert surviving_processes(tmp_path) == []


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
