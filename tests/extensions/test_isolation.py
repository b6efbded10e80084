"""An environment works as it does in a plain script, in a thread or in a process."""

import harness
import pytest
from scoring_helpers import NO_FUNCTION, surviving_processes, user_file


def played(toy, tmp_path, step, isolation, *changes, start="pass", is_async=False):
    """Train one step on an environment. Return the mean score, the errors and the time-outs."""
    keyword = "async def" if is_async else "def"
    code = f"""
        class Environment:
            def __init__(self):
                self.pid, self.db = os.getpid(), sqlite3.connect(":memory:")
                {start}
            {keyword} step(self, message):
                {step}
                return "on", float(self.pid == os.getpid()), False
            def close(self):
                self.db.close()
    """
    section = "rollout.multi_turn"
    environment = f"""{section}.environment.path={user_file(tmp_path, code)}
        {section}.isolation={isolation} {section}.max_assistant_turns=2
        trainer.total_training_steps=1"""
    (line,) = toy.train(toy.game, environment, *changes).metrics
    counts = [line[f"multi_turn/{name}"] for name in ("errors", "timeouts")]
    return line["critic/score/mean"], *counts


@pytest.mark.parametrize("is_async", harness.cases([False, True], quick=[False]))
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_an_environment_keeps_its_connection(toy, tmp_path, isolation, is_async):
    step, start = "self.db.execute('select 1')", "asyncio.run(asyncio.sleep(0))"
    result = played(toy, tmp_path, step, isolation, NO_FUNCTION, start=start, is_async=is_async)
    assert result == (2, 0, 0)


@pytest.mark.slow
def test_in_processes_an_environment_has_signals_and_the_interpreter_to_itself(toy, tmp_path):
    step = "signal.signal(signal.SIGALRM, print); _note(os.getpid()); _compute(0.1)"
    start = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    limit = "rollout.multi_turn.timeout=0.6"
    assert played(toy, tmp_path, step, "process", NO_FUNCTION, limit, start=start) == (2, 0, 0)
    assert (
        len(set((tmp_path / "pids").read_text().split())) == 12
        and surviving_processes(tmp_path) == []
    )


@pytest.mark.slow
def test_isolation_changes_no_result(toy):
    tools = f"{toy.caller} rollout.multi_turn.function_tool_path={harness.ROOT}/tests/toy_tools.py"
    tools += " data.max_response_length=120 rollout.multi_turn.max_parallel_calls=2"
    threads, processes = (
        toy.train(toy.game, tools, f"rollout.multi_turn.isolation={isolation}")
        for isolation in ("thread", "process")
    )
    assert sum(threads.series("multi_turn/tool_calls")) > 0
    assert threads.rollouts(2) == processes.rollouts(2)
